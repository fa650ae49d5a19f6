# Each target first sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test test-slow lint clean

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard csrc/*.* csrc/isa/*.*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/python -m pytest -q

test-slow: install
	$(BIN)/python -m pytest -q -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv build dist *.egg-info specfast/*.so
