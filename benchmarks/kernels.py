"""Times each op and the whole pass by the number of rows, beside PyTorch's matmul and attention."""

from typing import Annotated, Any

import measure
import random_model
import typer
from measure import DEFAULT_MODEL
from op_times import READING, time_ops
from rich.console import Console
from tables import new_table, rows_label

from specfast.backends.state import NODES, SamplingParams, write
from specfast.bench.hardware import describe
from specfast.cli import flags
from specfast.settings import integer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
@flags.shared("temperature", "quantize", "dtype", "device", "backend", "cuda_graphs", "threads", "revision")
def main(
    arguments: typer.Context,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    random_weights: random_model.Shape = None,
    rows: Annotated[
        list[int] | None, typer.Option(help="Can be repeated. By default 1, 2, 4, 6, 8, 16.")
    ] = None,
    context: Annotated[int, typer.Option(help="Tokens in the cache.")] = 128,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 15,
    **shared: Any,
) -> None:
    counts = sorted({1, *(integer("--rows", count, 1, NODES) for count in rows or (2, 4, 6, 8, 16))})
    longest = integer("--context", context, 1) + counts[-1]
    repeats = integer("--repeats", repeats, 1)
    open_engine = random_model.open_engine if random_weights else flags.open_engine
    with open_engine(
        {**arguments.params, "draft": "none", "max_context": longest, "prefix_cache": False}
    ) as engine:
        target = engine.target
        write(target.sampler.settings[0], SamplingParams(temperature=shared["temperature"]))
        times = time_ops(target, counts, context, repeats)

    reading = times.pop(READING)
    table = new_table("ms per pass", *(rows_label(count) for count in counts))
    whole, *names = dict.fromkeys(name for name, _ in times)
    for name in sorted(names, key=lambda name: names.index(name.removesuffix(", PyTorch"))):
        label = "  PyTorch" if name.endswith(", PyTorch") else name
        table.add_row(label, *(f"{times[name, count] * 1e3:.3f}" for count in counts))
    table.add_row(whole, *(f"{times[whole, count] * 1e3:.3f}" for count in counts))
    table.add_row("over one row", *(f"{times[whole, count] / times[whole, 1]:.2f}x" for count in counts))
    print(f"{random_weights or model}, {shared['quantize'] or 'as stored'}, {context} tokens of context")
    print(describe(target.decoder.backend))
    Console().print(table)
    print(f"one row reads weights and cache at {reading / times[whole, 1]:.0%} of the measured bandwidth")


if __name__ == "__main__":
    measure.run(app)
