"""Times models with unusual layers, such as experts, on random weights of their published shapes."""

from collections.abc import Iterator
from typing import Annotated, Any
from unittest.mock import patch

import measure
import passes
import random_model
import typer
from measure import medians
from report import console
from tables import new_table

from specfast.backends.state import write
from specfast.bench.hardware import Bandwidth, bytes_per_pass, describe
from specfast.cli import flags
from specfast.engine.core import EngineCore
from specfast.models.config import ModelConfig
from specfast.models.layers.moe import MoeConfig
from specfast.settings import choice, integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_CONTEXT = 63  # The passes are timed behind this many tokens.
_SHAPES = "qwen3.5-4b", "qwen3-30b-a3b", "gemma-4-e4b", "gemma-4-26b-a4b", "gpt-oss-20b", "tiny-hybrid"


def _own_op(config: ModelConfig) -> tuple[str, str]:
    """Returns the op whose share of a pass is timed, and what the table calls it."""
    if config.is_recurrent:
        return "recur", "the recurrence"
    return ("experts", "the experts") if config.of_kind(MoeConfig) else ("linear", "the matmuls")


def _timers(engine: EngineCore, chain: passes.ChainPass, rows: int) -> tuple[passes.Measure, passes.Measure]:
    """Times a pass over a chain whose drafts are all accepted, and then only its own kind of op."""
    decoder = engine.target.decoder
    backend = decoder.backend

    def set_up() -> None:
        chain.run(rows, _CONTEXT)
        write(decoder.batch.chosen, [0] * rows)

    def whole_pass() -> None:
        decoder.forward(engine.target.pool.cache, passes.bucket(backend, rows))
        decoder.commit(engine.target.pool.cache)

    set_up()
    name, _ = _own_op(engine.config)
    op = getattr(backend, name)
    with patch.object(backend, name, wraps=op) as recorder:
        whole_pass()

    def own_ops() -> None:
        for call in recorder.call_args_list:
            op(*call.args)

    time_whole = passes.timer(backend.capture(whole_pass), backend)

    def set_up_and_time() -> float:
        passes.timer(set_up, backend)()  # This waits for the device.
        return time_whole()

    return set_up_and_time, passes.timer(backend.capture(own_ops), backend)


def figures(
    engine: EngineCore,
    repeats: int,
    context: int = 200,
    tokens: int = 12,
    counts: tuple[int, ...] = (1, 4, 16),
) -> Iterator[list[str]]:
    """Yields a table's header and its rows."""
    measures = {
        "plain": passes.decoding(engine, context, tokens),
        "bandwidth": Bandwidth(engine.target.backend).measure,
        "prefill": passes.prefill(engine, context),
    }
    found = medians(measures, repeats)
    read = bytes_per_pass(engine.target, context)
    yield ["", "median"]
    yield ["plain decoding, tokens/s", f"{found['plain']:.1f}"]
    yield [f"its {read / 1e9:.2f} GB, of the bandwidth", f"{found['plain'] * read / found['bandwidth']:.0%}"]
    yield ["prefill, tokens/s", f"{found['prefill']:.0f}"]

    chain = passes.ChainPass(engine.target, _CONTEXT, prefilled=True)
    timers = {}
    for rows in counts:
        timers[rows, "whole"], timers[rows, "own"] = _timers(engine, chain, rows)
    times = medians(timers, repeats)
    _, kind = _own_op(engine.config)
    for rows in counts:
        whole = times[rows, "whole"]
        yield [f"a pass of {rows}, ms", f"{whole * 1e3:.2f}, {times[rows, 'own'] / whole:.0%} in {kind}"]


@app.command(help=__doc__)
@flags.shared("quantize", "dtype", "device", "threads")
def main(
    context: typer.Context,
    random_weights: Annotated[str, typer.Argument(help=", ".join(_SHAPES), metavar="SHAPE")],
    layers: Annotated[int | None, typer.Option(help="Keep only so many.")] = None,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 5,
    **shared: Any,
) -> None:
    choice("SHAPE", random_weights, _SHAPES)
    with random_model.open_engine({**context.params, "max_context": 512}, layers=layers) as engine:
        header, *rows = figures(engine, integer("--repeats", repeats, 1))
        table = new_table(*header, title=describe(engine.target.decoder.backend))
    for row in rows:
        table.add_row(*row)
    console.print(table)


if __name__ == "__main__":
    measure.run(app)
