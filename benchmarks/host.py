"""Measures the host's own work in a round, on a model so small that little else is left.

The first table gives the planner a GPU's costs, so that it drafts as much as it would on one, and
leaves out the time inside the kernels. The second is by the real clock, with nothing left out.
"""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any
from unittest.mock import patch

import measure
import random_model
import torch
import typer
from report import console
from rich import box
from rich.table import Table
from safetensors.torch import save_file
from tables import new_table
from tokenizers import Tokenizer, models

from specfast import Tree
from specfast.backends.cpu.backend import CpuBackend
from specfast.checkpoint.files import ModelFiles
from specfast.engine.core import EngineCore
from specfast.models.families import read_config
from specfast.models.shapes import tensor_shapes
from specfast.runtime.model_runner import ModelRunner
from specfast.settings import EngineArgs, Speculate, integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_BATCHES = (1, 32)
_MODES: dict[str, Speculate] = {"plain": 0, "chain of 4": 4, "tree of 15": Tree(15), "default": "auto"}
# These are like an 8B model and a 1B drafter on an H100, where about this many rows double a pass's time.
_TARGET_SECONDS = 6e-3
_DRAFT_SECONDS = 1e-3
_DOUBLING_ROWS = 256


def _save(folder: Path, seed: int, blur: float = 0) -> Path:
    """Saves a tiny random model. With a little blur it drafts for the sharp one, and is often right."""
    config = random_model.config_of("tiny")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token} ": token for token in range(config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0 ")).save(str(folder / "tokenizer.json"))
    sharp, blurred = (torch.Generator().manual_seed(start) for start in (seed, seed + 1))
    tensors = {
        name: (len(shape) == 1)
        + 0.2 * torch.randn(shape, generator=sharp)
        + blur * torch.randn(shape, generator=blurred)
        for name, shape in tensor_shapes(read_config(ModelFiles(folder))).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


class _GpuClock:
    """Stands still inside the kernels, and jumps by what each pass would take on a GPU."""

    def __init__(self, stack: ExitStack) -> None:
        self.kernels = 0.0
        self._simulated = 0.0
        self.rounds = 0
        capture = CpuBackend.capture
        replay = ModelRunner.replay

        def timed(run: Callable[[], None]) -> None:
            started = time.perf_counter()
            run()
            self.kernels += time.perf_counter() - started

        def simulated(runner: ModelRunner, rows: int) -> None:
            replay(runner, rows)
            live = int(runner.decoder.batch.table.numpy()[0])
            of_target = runner is self.target
            self.rounds += of_target
            seconds = _TARGET_SECONDS if of_target else _DRAFT_SECONDS
            self._simulated += seconds * (1 + live / _DOUBLING_ROWS if live else 0.2)

        self.target: ModelRunner | None = None
        stack.enter_context(
            patch.object(CpuBackend, "capture", lambda *given: partial(timed, capture(*given)))
        )
        stack.enter_context(patch.object(ModelRunner, "replay", simulated))
        stack.enter_context(patch.multiple(CpuBackend, buckets=(512,), cheap_rows=64))
        stack.enter_context(patch("specfast.backends.queue.Queue.mark", self.now))

    def now(self) -> float:
        return time.perf_counter() - self.kernels + self._simulated


def _open(target: Path, draft: Path | str) -> EngineCore:
    return EngineCore(EngineArgs(target, draft=draft, device="cpu", threads=1, max_batch=max(_BATCHES)))


def _generate(engine: EngineCore, batch: int, speculate: Speculate, tokens: int) -> tuple[float, float]:
    """Returns the seconds for a batch of new prompts, and the tokens that a request gains in a round."""
    prompts = torch.randint(engine.config.vocabulary, (batch, 8)).tolist()
    started = time.perf_counter()
    results = engine.generate(prompts, speculate=speculate, max_new_tokens=tokens, ignore_eos=True)
    assert isinstance(results, list)
    seconds = time.perf_counter() - started
    return seconds, batch * tokens / sum(result.stats.target_calls for result in results)


def python_per_round(target: Path, draft: Path, tokens: int, repeats: int) -> Table:
    table = new_table(
        "Python per round", *(f"{name} at batch {n}" for n in _BATCHES for name in ("ms", "tokens"))
    )
    with ExitStack() as stack:
        clock = _GpuClock(stack)
        engine = stack.enter_context(_open(target, draft))
        clock.target = engine.target.runner
        engine.loop.stepper.planner.clock = clock.now

        def run(batch: int, speculate: Speculate) -> tuple[float, float]:
            clock.rounds = 0
            before = clock.kernels
            seconds, gained = _generate(engine, batch, speculate, tokens)
            return (seconds - clock.kernels + before) / clock.rounds * 1e3, gained

        for name, speculate in _MODES.items():
            runs = ([run(batch, speculate) for _ in range(1 + repeats)][1:] for batch in _BATCHES)
            table.add_row(
                name, *(f"{median(column):.2f}" for some in runs for column in zip(*some, strict=True))
            )
    return table


def default_over_plain(target: Path, drafts: dict[str, Any], tokens: int, repeats: int) -> Table:
    table = new_table("Default over plain", *(f"batch {batch}" for batch in _BATCHES))
    for name, draft in drafts.items():
        with _open(target, draft) as engine:

            def ratio(batch: int, engine: EngineCore = engine) -> float:
                plain, default = (_generate(engine, batch, mode, tokens)[0] for mode in (0, "auto"))
                return plain / default

            table.add_row(
                name, *(f"{median(ratio(batch) for _ in range(repeats)):.2f}" for batch in _BATCHES)
            )
    return table


@app.command(help=__doc__)
def main(
    tokens: Annotated[int, typer.Option(help="The length of each answer.")] = 256,
    repeats: Annotated[int, typer.Option(help="Runs behind each median.")] = 9,
) -> None:
    sizes = integer("--tokens", tokens, 2, 4096), integer("--repeats", repeats, 1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        target = _save(Path(folder, "target"), 0)
        good = _save(Path(folder, "good"), 0, blur=0.003)
        drafts = {
            "a good drafter": good,
            "a useless drafter": _save(Path(folder, "bad"), 2),
            "lookup": "lookup",
        }
        for table in (python_per_round(target, good, *sizes), default_over_plain(target, drafts, *sizes)):
            table.box = box.SIMPLE
            console.print(table)


if __name__ == "__main__":
    measure.run(app)
