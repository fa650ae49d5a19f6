"""Tests the GPU back end and measures it, with no network and no model. Attach its file to a bug report.

Each stage runs in a process of its own, so one that crashes or hangs does not stop the others.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import measure
import torch
import typer
from gpu import native
from gpu import stages as gpu_stages
from gpu import tuning as gpu_tuning
from gpu.stages import FULL, SHALLOW, TINY, Rows
from rich.console import Console
from tables import new_table

import specfast
from specfast import SpecfastError
from specfast.settings import choice, number
from specfast.utils.saving import staged

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_VERSION = 1
_ROOT = Path(__file__).resolve().parents[1]
# The most telling come first: row invariance, the unpacking that no interpreter can run, and real graphs.
# Each entry is a file and the names of some of its tests, and gets a process.
_TESTS = [
    ("kernels/test_invariance.py", "test_a_rows_sums_are_the_same_bits_in_any_company_every_time"),
    ("kernels/test_unpack.py",),
    ("kernels/test_invariance.py", "test_the_logits_of_a_wide_model_are_the_same_bits_by_every_route"),
    ("kernels/test_engine.py", "test_speculation_with_graphs_equals_plain_decoding_without"),
    ("kernels/test_launch_ahead.py",),
    (
        "kernels/test_fusion.py",
        "test_a_norm_within_the_matmul_gives_the_same_bits",
        "test_rope_within_the_matmul_gives_the_same_bits",
    ),
    ("backends/test_attention.py", "test_no_choice_of_tiles_or_of_company_changes_a_bit"),
    (
        "backends/test_attention.py",
        "test_rows_too_many_for_the_scratch_are_folded_in_wide_tiles_to_the_same_bits",
        "test_a_launch_leaves_its_counters_at_zero",
    ),
    ("backends/test_layers.py",),
    ("kernels/test_engine.py", "test_a_round_is_one_upload_replays_and_one_read"),
    ("backends/test_linear.py", "test_pack_keeps_the_values_of_its_format"),
    ("backends/test_trees.py",),
    ("backends/test_sampling.py", "test_a_large_vocabulary_with_many_ties"),
]
# The first test runs for each of these in a process of its own.
_FORMATS = ("bfloat16", "int4", "int8", "nf4", "gptq", "q4_k", "fp8")
_TINY_TESTS = "backends/test_trees.py", "test_a_guess_and_a_drafter_share_one_tree"
_TEST_SHARE = 0.45  # The tests, and the compiling beside them, may take this share of the time.
_TEST_BYTES = 4 << 30  # A process that tests takes up to this much of the GPU's memory.
_COMPILE_BYTES = 9 << 30  # A process that compiles a stage's kernels takes up to this much.
_NOT_PRECOMPILED = ("cold-start", "transformers", "cpu")  # These find no use for Triton's cache.
_TUNING_SECONDS = 900


class _Outcome(NamedTuple):
    status: str  # This is "passed", "failed", "out of time" or "skipped".
    output: str
    tables: Sequence[Rows] = ()


def _node_ids(file: str, *names: str) -> list[str]:
    """Returns pytest's arguments for these tests of a file, or without a name for all."""
    return [f"tests/{file}::{name}" for name in names] or [f"tests/{file}"]


def _title(arguments: list[str]) -> str:
    return " ".join(argument.rpartition("::")[2] for argument in arguments)


def _last_of(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")[-4000:]


@contextmanager
def _started(command: list[str]) -> Iterator[Callable[[float], tuple[str, str]]]:
    """Starts Python, and gives a function that lets it run for so many seconds.

    That function returns how the process ended, and the last of its output. It first sends a line, for
    which a stage waits once it has imported its modules.
    """
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *command], cwd=_ROOT, **pipes) as process:

        def finish(seconds: float) -> tuple[str, str]:
            try:
                output, _ = process.communicate(b"\n", timeout=max(seconds, 0))
            except subprocess.TimeoutExpired as expired:
                process.kill()
                process.wait()  # The next stage needs its memory.
                return "out of time", _last_of(expired.stdout)
            return "failed" if process.returncode else "passed", _last_of(output)

        try:
            yield finish
        finally:
            process.kill()


def _versions() -> dict[str, str]:
    """Returns the packages' versions, and that of the assembler, which TRITON_PTXAS_PATH can replace."""
    import triton

    packages = {name: version(name) for name in ("torch", "triton", "transformers")}
    return packages | {"ptxas": triton.knobs.nvidia.ptxas.version}


class _GpuMemory:
    """Holds a process back until the others leave it room."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= self._size)
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


class _Check:
    def __init__(self, out: Path, tiny: bool, folder: Path) -> None:
        """`folder` is for the stages' tables and for the C++ extension, if that has to be built."""
        self._out = out
        self._folder = folder
        self._why_no_cpu = ""
        self._tiny = tiny
        self._console = Console(markup=False, width=130)
        self.stages: list[dict[str, Any]] = []
        self._memory = _GpuMemory(0 if tiny else torch.cuda.mem_get_info()[0])
        self._about = {
            "format_version": _VERSION,
            "hardware": "Triton's interpreter" if tiny else torch.cuda.get_device_name(),
            "versions": _versions(),
        }
        self._save()

    def _save(self) -> None:
        with staged(self._out) as staging:
            staging.write_text(
                json.dumps({**self._about, "stages": self.stages}, indent=1) + "\n", encoding="utf-8"
            )

    def _add(self, name: str, outcome: _Outcome, started: float) -> None:
        status, output, tables = outcome
        seconds = round(time.monotonic() - started)
        self.stages.append(
            {"name": name, "status": status, "seconds": seconds, "output": output, "tables": tables}
        )
        self._save()
        self._console.print(f"{name}: {status} after {seconds} s")
        if status != "passed":
            self._console.print(output)
        for header, *rows in tables:
            table = new_table(*header)
            for row in rows:
                table.add_row(*row)
            self._console.print(table)

    @contextmanager
    def _stage(self, name: str, *flags: str) -> Iterator[Callable[[float], _Outcome]]:
        """Starts a stage's process, and gives a function that runs the stage for at most so many seconds."""
        if name == "cpu" and self._why_no_cpu:
            yield lambda _: _Outcome("skipped", self._why_no_cpu)
            return
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            command = [str(Path(__file__).resolve()), f"--stage={name}", f"--out={file.name}", "--wait"]
            with _started([*command, f"--built={self._folder}", *flags, *["--tiny"] * self._tiny]) as finish:
                yield lambda seconds: _Outcome(*finish(seconds), [json.loads(line) for line in file])

    def _build(self, seconds: float) -> _Outcome:
        """Builds the C++ extension, or notes why the stage `cpu` has none."""
        try:
            native.build(_ROOT / "csrc", self._folder, seconds)
        except native.MissingTools as error:
            self._why_no_cpu = f"The C++ extension is not built, and {error}."
            return _Outcome("skipped", self._why_no_cpu)
        except subprocess.CalledProcessError as error:
            self._why_no_cpu = "The C++ extension failed to build."
            return _Outcome("failed", _last_of(error.stdout))
        except subprocess.TimeoutExpired:
            self._why_no_cpu = "The C++ extension was not built in time: raise --minutes."
            return _Outcome("out of time", "")
        return _Outcome("passed", "")

    def tests(self) -> list[list[str]]:
        """Returns pytest's arguments for each process."""
        if self._tiny:
            return [_node_ids(*_TINY_TESTS)]
        first, *others = (_node_ids(*entry) for entry in _TESTS)
        return [[*first, "-k", name] for name in _FORMATS] + others

    def test_and_compile(
        self, tests: list[list[str]], stages: list[str], seconds: float, build: bool = False
    ) -> None:
        """Runs the tests side by side. Meanwhile the stages run on two layers, which fills Triton's cache.

        With `build`, the C++ extension is built beside them.
        """
        started = time.monotonic()
        marker = "slow" if self._tiny else "gpu"
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker]

        def run_test(arguments: list[str]) -> _Outcome:
            with self._memory.reserved(_TEST_BYTES), _started(pytest + arguments) as finish:
                return _Outcome(*finish(started + seconds - time.monotonic()))

        def compile_stage(name: str) -> _Outcome:
            with self._memory.reserved(_COMPILE_BYTES), self._stage(name, "--precompile") as run:
                return run(started + seconds - time.monotonic())._replace(tables=())

        to_compile = [] if self._tiny else [name for name in stages if name not in _NOT_PRECOMPILED]
        # With a thread for each core in each process, PyTorch's threads would spin and wait for each other.
        with patch.dict(os.environ, OMP_NUM_THREADS="2"), ThreadPoolExecutor(os.cpu_count()) as pool:
            runs = {"building the C++ extension": pool.submit(self._build, seconds)} if build else {}
            runs |= {_title(test): pool.submit(run_test, test) for test in tests}
            compiles = {name: pool.submit(compile_stage, name) for name in to_compile}
            for name, run in runs.items():
                self._add(name, run.result(), started)
            for name, compiled in compiles.items():
                if compiled.result().status != "passed":
                    self._add(f"compiling {name}", compiled.result(), started)

    def measure(self, stages: list[str], deadline: float) -> None:
        """Runs the stages in turn. While one loads its model, the next one imports its modules."""
        with ExitStack() as stack:
            processes = (stack.enter_context(self._stage(name)) for name in stages)
            runs = list(islice(processes, 1))
            for index, name in enumerate(stages):
                runs += islice(processes, 1)
                started = time.monotonic()
                # A stage may take twice its share of the time left, so one that hangs leaves some for others.
                share = min(2 / (len(stages) - index), 1)
                self._add(name, runs[index]((deadline - started) * share), started)


@app.command(help=__doc__)
def main(
    out: Annotated[Path, typer.Option(help="The results, saved after each stage.", dir_okay=False)] = Path(
        "gpu_check.json"
    ),
    minutes: Annotated[float, typer.Option(help="The time for everything but tuning.")] = 7.5,
    only: Annotated[list[str] | None, typer.Option(help="tests, or a stage. Can be repeated.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Then look for the best tile table.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Run at toy sizes in Triton's interpreter.")] = False,
    stage: Annotated[str | None, typer.Option(hidden=True)] = None,
    precompile: Annotated[bool, typer.Option(hidden=True)] = False,
    wait: Annotated[bool, typer.Option(hidden=True)] = False,
    built: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    if stage:
        if wait and not sys.stdin.readline():
            return  # The check has ended before this stage's turn.
        if built:
            specfast.__path__.append(str(built))
        sizes = TINY if tiny else SHALLOW if precompile else FULL
        for table in (gpu_stages.STAGES | gpu_tuning.STAGES)[stage](sizes):
            with out.open("a") as file:
                print(json.dumps(table), file=file)
        return
    started = time.monotonic()
    seconds = 60 * number("--minutes", minutes, 0.1, 1e4)
    for name in only or ():
        choice("--only", name, ("tests", *gpu_stages.STAGES, *gpu_tuning.STAGES))
    if tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        raise SpecfastError("PyTorch finds no CUDA device: --tiny runs this check in Triton's interpreter")
    wanted = only or ["tests", *gpu_stages.STAGES]
    stages = [name for name in gpu_stages.STAGES if name in wanted]
    tuning = [name for name in gpu_tuning.STAGES if tune or name in wanted]
    build = "cpu" in stages and not native.is_built()
    with tempfile.TemporaryDirectory() as folder:
        check = _Check(out, tiny, Path(folder))
        if "tests" in wanted:
            check.test_and_compile(check.tests(), stages, _TEST_SHARE * seconds, build)
        else:
            check.test_and_compile([], [], _TEST_SHARE * seconds, build)
        check.measure(stages, started + seconds)
        check.test_and_compile([], tuning, _TUNING_SECONDS)
        check.measure(tuning, time.monotonic() + _TUNING_SECONDS)
    if failed := [each["name"] for each in check.stages if each["status"] not in ("passed", "skipped")]:
        raise SpecfastError(f"these did not pass: {', '.join(failed)}. {out} has their output")
    print(f"The results are in {out}.")


if __name__ == "__main__":
    measure.run(app)
