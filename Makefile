# Each target first sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# A process for each core, so one PyTorch thread in each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

# PyPI's PyTorch for Linux brings several GB of CUDA libraries and Triton. This index has one without them.
CPU_TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
PIP := $(BIN)/python -m pip install --constraint constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*.* csrc/isa/*.*)

.PHONY: runnable install test test-slow test-old-triton lint wheel clean

$(BIN)/python:
	$(PYTHON) -m venv .venv

# What ./run needs.
runnable: .venv/runnable

.venv/runnable: $(SOURCES) | $(BIN)/python
	@echo "specfast: installing into .venv; compiling the kernels takes a few minutes"
	test "$$(uname)" != Linux || command -v nvidia-smi || \
		$(PIP) --no-deps --retries 1 --index-url $(CPU_TORCH_INDEX) torch || \
		echo "specfast: taking PyPI's larger PyTorch instead"
	$(PIP) --editable '.[serve]'
	touch $@

# The same with the developers' tools.
install: .venv/installed

.venv/installed: $(SOURCES) | $(BIN)/python
	$(PIP) --quiet --editable '.[dev]'
	touch $@ .venv/runnable

test: install
	$(PYTEST)

# The packages that trained drafters and checkpoints are held against, without what only training needs.
.venv/authors: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0 loguru pydantic-settings python-dotenv \
		peft==0.22.0 compressed-tensors==0.21.0

test-slow: install .venv/authors
	PYTHONPATH=.venv/authors $(PYTEST) -m slow

# The oldest Triton that we support, and a NumPy that its interpreter works with.
.venv/old-triton: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0 'numpy<2.4'

test-old-triton: .venv/old-triton
	PYTHONPATH=$< $(PYTEST) -m oldest

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	@# import-linter does not follow the link to kernels/, which belongs to the back ends' layer.
	! grep -E '(from|import) specfast' kernels/*.py | grep -vE 'specfast\.(backends|kernels)'
	$(BIN)/mypy

# A wheel in dist/ that needs no compiler, for Linux with this machine's glibc or a newer one.
# `pipx run cibuildwheel` builds for older ones too, in Docker.
wheel: | $(BIN)/python
	$(PIP) --quiet build auditwheel patchelf
	$(BIN)/python -m build --outdir build/unrepaired
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --strip --wheel-dir dist build/unrepaired/*.whl

clean:
	rm -rf .venv build dist *.egg-info specfast/*.so
