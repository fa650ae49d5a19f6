"""Times models with recurrent layers or experts, on random weights of their published shapes."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Annotated, Any
from unittest.mock import patch

import measure
import random_model
import typer
from report import console
from tables import new_table

from specfast.backends.state import write
from specfast.bench.hardware import Bandwidth, bytes_per_pass, describe, seconds
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.models.layers.delta_net import DeltaNetConfig
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.tree import root_row, tree_rows
from specfast.settings import choice, integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _pass_times(engine: EngineCore, prompt: list[int], rows: int) -> tuple[float, float]:
    """Returns the seconds of a pass over a chain whose drafts are all accepted, and of its own kind of op."""
    target = engine.target
    table = BlockTable()
    decoder = target.decoder
    cache = target.pool.cache
    backend = target.decoder.backend
    write(decoder.batch.drafts[0], prompt[:rows])
    root = root_row(prompt[-1], len(prompt) - 1, len(prompt))
    target.runner.run([SequenceInput.of(table, prompt, [root])])
    target.runner.run([SequenceInput.of(table, prompt, tree_rows(root, range(rows - 1)))])
    assert decoder.batch.count == rows, "the prompt is still in the batch"
    write(decoder.batch.chosen, [0] * rows)
    bucket = next(each for each in backend.buckets if each >= rows)

    def everything() -> None:
        decoder.forward(cache, bucket)
        decoder.commit(cache)

    name = "recur" if engine.config.is_recurrent else "experts"
    with patch.object(backend, name, wraps=getattr(backend, name)) as op:
        whole = backend.capture(everything)
        whole()
    calls = [
        partial(getattr(backend, name), *call.args) for call in op.call_args_list[: _calls_in_a_pass(engine)]
    ]
    kind_only = backend.capture(partial(_run_all, calls))
    kind_only()
    times = seconds(whole, backend.device), seconds(kind_only, backend.device)
    target.pool.release(table)
    return times


def _run_all(calls: list[partial[None]]) -> None:
    for call in calls:
        call()


def _calls_in_a_pass(engine: EngineCore) -> int:
    return 2 * len(engine.config.of_kind(DeltaNetConfig)) or len(engine.config.layers)


def figures(
    engine: EngineCore,
    repeats: int,
    context: int = 200,
    tokens: int = 12,
    counts: tuple[int, ...] = (1, 4, 16),
) -> Iterator[list[str]]:
    """Yields a table's header and its rows."""
    target = engine.target
    prompt = [3 + index * 7919 % 500 for index in range(context)]
    bandwidth = Bandwidth(target.decoder.backend)
    read = bytes_per_pass(target, context)
    engine.generate(prompt, max_new_tokens=2, ignore_eos=True, speculate=0)  # This compiles.
    runs = [
        (
            engine.generate(prompt, max_new_tokens=tokens, ignore_eos=True, speculate=0).stats,
            bandwidth.measure(),
        )
        for _ in range(repeats)
    ]
    yield ["", "median"]
    yield ["plain decoding, tokens/s", f"{median(stats.tokens_per_second for stats, _ in runs):.1f}"]
    yield [
        f"its {read / 1e9:.2f} GB, of the bandwidth",
        f"{median(stats.tokens_per_second * read / most for stats, most in runs):.0%}",
    ]
    yield ["prefill, tokens/s", f"{median(context / stats.time_to_first_token for stats, _ in runs):.0f}"]
    times: dict[int, list[tuple[float, float]]] = {rows: [] for rows in counts}
    for _ in range(repeats):
        for rows in counts:
            times[rows].append(_pass_times(engine, prompt[:64], rows))
    for rows, found in times.items():
        share = median(kind_only / whole for whole, kind_only in found)
        kind = "the recurrence" if engine.config.is_recurrent else "the experts"
        yield [
            f"a pass of {rows}, ms",
            f"{median(whole for whole, _ in found) * 1e3:.2f}, {share:.0%} in {kind}",
        ]


@app.command(help=__doc__)
@flags.shared("quantize", "dtype", "device", "threads")
def main(
    context: typer.Context,
    random_weights: Annotated[str, typer.Argument(help="qwen3.5-4b or qwen3-30b-a3b.", metavar="SHAPE")],
    layers: Annotated[int | None, typer.Option(help="Keep only so many.")] = None,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 5,
    **shared: Any,
) -> None:
    choice("SHAPE", random_weights, ("qwen3.5-4b", "qwen3-30b-a3b", "tiny-hybrid"))
    with random_model.open_engine({**context.params, "max_context": 512}, layers=layers) as engine:
        header, *rows = figures(engine, integer("--repeats", repeats, 1))
        table = new_table(*header, title=describe(engine.target.decoder.backend))
    for row in rows:
        table.add_row(*row)
    console.print(table)


if __name__ == "__main__":
    measure.run(app)
