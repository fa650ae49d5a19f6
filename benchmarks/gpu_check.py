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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import measure
import torch
import typer
from gpu import stages as gpu_stages
from gpu import tuning as gpu_tuning
from gpu.stages import FULL, SHALLOW, TINY
from rich.console import Console
from tables import new_table

from specfast import SpecfastError
from specfast.settings import choice, number
from specfast.utils.saving import staged

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_VERSION = 1
_ROOT = Path(__file__).resolve().parents[1]
# The most telling come first: row invariance, the unpacking that no interpreter can run, and real graphs.
_TESTS = [
    "tests/kernels/test_invariance.py::test_a_rows_sums_are_the_same_bits_in_any_company_every_time",
    "tests/backends/test_linear.py::test_pack_keeps_the_values_of_its_format",
    "tests/kernels/test_invariance.py::test_the_logits_of_a_wide_model_are_the_same_bits_by_every_route",
    "tests/kernels/test_engine.py::test_speculation_with_graphs_equals_plain_decoding_without",
    "tests/kernels/test_engine.py::test_a_round_is_one_upload_replays_and_one_read",
    "tests/backends/test_trees.py",
    "tests/backends/test_layers.py",
    "tests/backends/test_attention.py::test_no_choice_of_tiles_changes_a_bit",
    "tests/backends/test_sampling.py::test_a_large_vocabulary_with_many_ties",
]
# The first test runs for each of these in a process of its own.
_FORMATS = ("bfloat16", "int4", "int8", "nf4", "gptq", "q4_k", "fp8")
_TINY_TESTS = ["tests/backends/test_trees.py::test_a_guess_and_a_drafter_share_one_tree"]
_TEST_SHARE = 0.45  # The tests, and the compiling beside them, may take this share of the time.
_TEST_BYTES = 5 << 30  # A process that tests takes up to this much of the GPU's memory.
_COMPILE_BYTES = 9 << 30  # A process that compiles a stage's kernels takes up to this much.
_TUNING_SECONDS = 900


def _run(command: list[str], seconds: float) -> tuple[str, str]:
    """Returns how a process ended, and the last of its output."""
    try:
        done = subprocess.run(
            [sys.executable, *command],
            cwd=_ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=max(seconds, 0),
        )
        status = "failed" if done.returncode else "passed"
        output = done.stdout
    except subprocess.TimeoutExpired as expired:
        status = "out of time"
        output = expired.stdout or b""
    return status, output.decode(errors="replace")[-4000:]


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
    def __init__(self, out: Path, tiny: bool) -> None:
        self._out = out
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

    def _add(self, name: str, status: str, output: str, started: float, tables: list[Any]) -> None:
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

    def _stage(self, name: str, seconds: float, *flags: str) -> tuple[str, str, list[Any]]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "tables")
            file.touch()
            command = [
                str(Path(__file__).resolve()),
                f"--stage={name}",
                f"--out={file}",
                *flags,
                *["--tiny"] * self._tiny,
            ]
            return *_run(command, seconds), [json.loads(line) for line in file.read_text().splitlines()]

    def tests(self) -> list[list[str]]:
        """Returns pytest's arguments for each process."""
        if self._tiny:
            return [_TINY_TESTS]
        return [[_TESTS[0], "-k", name] for name in _FORMATS] + [[test] for test in _TESTS[1:]]

    def test_and_compile(self, tests: list[list[str]], stages: list[str], seconds: float) -> None:
        """Runs the tests side by side. Meanwhile the stages run on two layers, which fills Triton's cache."""
        started = time.monotonic()
        marker = "slow" if self._tiny else "gpu"
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker]

        def run_test(arguments: list[str]) -> tuple[str, str]:
            with self._memory.reserved(_TEST_BYTES):
                return _run(pytest + arguments, started + seconds - time.monotonic())

        def compile_stage(name: str) -> tuple[str, str, list[Any]]:
            with self._memory.reserved(_COMPILE_BYTES):
                return self._stage(name, started + seconds - time.monotonic(), "--precompile")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            runs = {" ".join(test).rpartition("::")[2]: pool.submit(run_test, test) for test in tests}
            compiles = {name: pool.submit(compile_stage, name) for name in stages if not self._tiny}
            for name, run in runs.items():
                self._add(name, *run.result(), started, [])
            for name, compiled in compiles.items():
                status, output, _ = compiled.result()
                if status != "passed":
                    self._add(f"compiling {name}", status, output, started, [])

    def measure(self, stages: list[str], deadline: float) -> None:
        for index, name in enumerate(stages):
            started = time.monotonic()
            # A stage may take twice its share of the time left, so one that hangs leaves some for the others.
            status, output, tables = self._stage(
                name, (deadline - started) * min(2 / (len(stages) - index), 1)
            )
            self._add(name, status, output, started, tables)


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
) -> None:
    if stage:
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
    check = _Check(out, tiny)
    if "tests" in wanted:
        check.test_and_compile(check.tests(), stages, _TEST_SHARE * seconds)
    check.measure(stages, started + seconds)
    check.test_and_compile([], tuning, _TUNING_SECONDS)
    check.measure(tuning, time.monotonic() + _TUNING_SECONDS)
    if failed := [each["name"] for each in check.stages if each["status"] != "passed"]:
        raise SpecfastError(f"these did not pass: {', '.join(failed)}. {out} has their output")
    print(f"The results are in {out}.")


if __name__ == "__main__":
    measure.run(app)
