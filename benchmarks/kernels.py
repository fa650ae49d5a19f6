"""Times each op, and the whole pass, by the number of rows."""

from collections.abc import Callable
from statistics import median
from typing import Annotated

import torch
import typer
from measure import DEFAULT_MODEL, describe, seconds, target_of
from rich import box
from rich.console import Console
from rich.table import Table

from specfast import SettingError, flags
from specfast.backends.state import NODES, LaneSettings, write
from specfast.cache import LANE, Holding
from specfast.drafters.base import Draft, root_row
from specfast.settings import MAX_LOGPROBS, integer
from specfast.target import Target

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Work = Callable[[], None]


def captured_ops(target: Target) -> dict[str, Work]:
    """Each op as often as a pass calls it, on each layer's own weights so that none stays cached."""
    decoder, cache, sampler = target.decoder, target.pool.cache, target.sampler
    ops, step, weights, config, logits = (
        decoder.backend,
        decoder.step,
        decoder.weights,
        decoder.config,
        decoder.logits,
    )

    def noise(width: int) -> torch.Tensor:
        return torch.randn(len(step.rows), width, dtype=ops.dtype, device=ops.device)

    def layers(op: Callable[[int], None], times: int = 1) -> Work:
        def each() -> None:
            for index in list(range(config.layers)) * times:
                op(index)

        return each

    x, y, residual, wide, gated = map(noise, [config.hidden] * 3 + [config.intermediate] * 2)
    qkv, attended = (
        noise((config.heads + 2 * config.kv_heads) * config.head_dim),
        noise(config.heads * config.head_dim),
    )
    rope, layer, rows = config.rope.table(decoder.context).to(ops.device), weights.layers, step.count
    ids = torch.zeros(len(logits), MAX_LOGPROBS, dtype=torch.int64, device=ops.device)
    scores, values = (torch.zeros(len(logits), MAX_LOGPROBS + n, device=ops.device) for n in (0, 1))
    work: dict[str, Work] = {
        "embed": lambda: ops.embed(weights.embedding, step, y),
        "add_norm": layers(lambda i: ops.add_norm(residual, x, weights.norm, config.eps, y, rows), times=2),
        "linear: qkv": layers(lambda i: ops.linear(x, layer[i].qkv, qkv, rows)),
        "rope_store": layers(lambda i: ops.rope_store(qkv, rope, cache, i, step)),
        "attend": layers(lambda i: ops.attend(qkv, cache, i, step, attended)),
        "linear: attention out": layers(lambda i: ops.linear(attended, layer[i].attention_out, y, rows)),
        "linear: gate and up": layers(lambda i: ops.linear(x, layer[i].gate_up, gated, rows)),
        "linear: down": layers(lambda i: ops.linear(wide, layer[i].down, y, rows)),
        "linear: head": lambda: ops.linear(x, weights.head, logits, step.outputs),
        "propose": lambda: ops.propose(logits, step, sampler, ids, scores),
        "accept": lambda: ops.accept(logits, step, sampler),
        "commit": lambda: ops.commit(cache, step),
        "logprobs": lambda: ops.logprobs(logits, step, ids, values),
    }
    return {name: ops.capture(op) for name, op in work.items()}


def time_ops(target: Target, counts: list[int], context: int, repeats: int) -> dict[str, list[float]]:
    """Median seconds for a chain of each row count. The counts take turns, as the machine may be noisy."""
    tokens = torch.randint(target.decoder.config.vocabulary, (context,)).tolist()
    holding, root = Holding(), root_row(tokens[-1], context - 1, context)
    target.runner.run(holding, tokens, [root])
    ops = captured_ops(target)
    times: dict[str, list[list[float]]] = {name: [[] for _ in counts] for name in ("whole pass", *ops)}
    for _ in range(repeats):
        for column, count in enumerate(counts):
            rows, holding.length = Draft.chain([0] * (count - 1)).rows(root), context - 1
            whole = lambda: target.runner.run(holding, tokens, rows)  # noqa: B023, E731
            for name, work in {"whole pass": whole, **ops}.items():
                times[name][column].append(seconds(work, target.decoder.backend.device))
    return {name: [median(column) for column in columns] for name, columns in times.items()}


@app.command(help=__doc__)
def main(
    arguments: typer.Context,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    rows: Annotated[
        list[int] | None, typer.Option(help="Can be repeated. By default 1, 2, 4, 6, 8, 16.")
    ] = None,
    context: Annotated[int, typer.Option(help="Tokens in the cache.")] = 128,
    repeats: Annotated[int, typer.Option(help="Timings behind each median.")] = 15,
    temperature: flags.Temperature = 0.0,
    quantize: flags.Quantize = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    cuda_graphs: flags.CudaGraphs = True,
    threads: flags.Threads = None,
    revision: flags.Revision = None,
) -> None:
    counts = sorted({1, *(integer("--rows", count, 1, NODES) for count in rows or (2, 4, 6, 8, 16))})
    with flags.open_engine({**arguments.params, "draft": "none"}) as engine:
        if not 0 < context <= engine.max_context - counts[-1]:
            raise SettingError(
                f"--context must be from 1 to {engine.max_context - counts[-1]}, not {context}"
            )
        target = target_of(engine)
        write(target.sampler.settings[LANE], LaneSettings(temperature=temperature))
        times = time_ops(target, counts, context, integer("--repeats", repeats, 1))

    table = Table("ms per pass", *(f"{count} row{'s' * (count > 1)}" for count in counts), box=box.SIMPLE)
    whole = times.pop("whole pass")
    for name, medians in (*times.items(), ("whole pass", whole)):
        table.add_row(name, *(f"{time * 1e3:.2f}" for time in medians))
    table.add_row("over one row", *(f"{time / whole[0]:.2f}x" for time in whole))
    print(
        f"{model}, {quantize or 'as stored'}, {context} tokens of context\n{describe(target.decoder.backend)}"
    )
    Console().print(table)


if __name__ == "__main__":
    flags.run(app)
