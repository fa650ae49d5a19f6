"""Times other tiles for `gpu_check.py --tune`, and reports the best as lines for kernels/tiles.py."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from measure import medians
from op_times import each_layer
from passes import ChainPass, bucket, timer

from gpu.stages import Rows, Sizes, open_engine
from specfast.backends.base import Backend, Weight
from specfast.runtime.target import Target, verification_ops
from specfast.runtime.tree import committed_rows, root_row

_HEADER = ["for kernels/tiles.py", "ms now", "ms then", "choices that changed a bit"]


def _times(
    backend: Backend, choices: dict[Any, Any], ops: Callable[[], None], outs: list[torch.Tensor], repeats: int
) -> tuple[dict[Any, float], list[Any]]:
    """Times the ops under each choice's patch. Also returns the choices that changed the first's bits."""
    from triton.errors import TritonError

    replays = {}
    expected = None
    refused = []
    for choice, patched in choices.items():
        try:
            with patched:
                (replay := backend.capture(ops))()
        except TritonError:  # The chip has no room for it.
            continue
        expected = expected or [out.clone() for out in outs]
        if all(map(torch.equal, outs, expected)):
            replays[choice] = partial(_under, patched, replay)
        else:
            refused.append(choice)
    return medians({choice: timer(run, backend) for choice, run in replays.items()}, repeats), refused


def _best(
    backend: Backend, choices: dict[Any, Any], ops: Callable[[], None], outs: list[torch.Tensor], repeats: int
) -> list[Any]:
    """Returns a table's row for the fastest of some choices, of which the first is the present one."""
    times, refused = _times(backend, choices, ops, outs, repeats)
    best = min(times, key=times.__getitem__)
    return [
        best,
        *(f"{each * 1e3:.3f}" for each in (next(iter(times.values())), times[best])),
        ", ".join(map(str, refused)),
    ]


def _under(patched: Any, replay: Callable[[], None]) -> None:
    with patched:  # Without graphs, a replay reads the table again.
        replay()


def _neighbours(tile: Any, most_rows: int, gated: bool) -> list[Any]:
    """Returns the tile, and those that differ from it in one respect."""
    others = [tile._replace(stages=max(tile.stages + step, 2)) for step in (-2, -1, 2)]
    others.append(tile._replace(channels=192 - tile.channels, warps=12 - tile.warps))
    others += [
        tile._replace(rows=rows)
        for rows in (tile.rows // 2, tile.rows * 2)
        if 32 <= rows <= min(most_rows, 256)
    ]
    return list(
        dict.fromkeys(
            [tile, *others, *[tile._replace(split_k=not tile.split_k)] * (not gated and most_rows <= 256)]
        )
    )


def _attention_neighbours(tile: Any) -> list[Any]:
    """Is `_neighbours` for attention. `fold` stays: what wins in a batch would starve one long sequence."""
    return [
        tile,
        tile._replace(queries=192 - tile.queries),
        *(tile._replace(stages=max(tile.stages + step, 1)) for step in (-2, 2)),
        *(tile._replace(programs=programs) for programs in (tile.programs // 2, tile.programs * 2)),
    ]


def _matmuls(
    backend: Backend, layers: list[list[Weight]], rows: int
) -> tuple[Callable[[], None], list[torch.Tensor]]:
    new = partial(torch.randn, rows, dtype=backend.dtype, device=backend.device)
    inputs = [new(weight.columns) for weight in layers[0]]
    outs = [new(weight.channels) for weight in layers[0]]
    count = torch.tensor([rows], device=backend.device)

    def layer(index: int) -> None:
        for x, weight, out in zip(inputs, layers[index], outs, strict=True):
            backend.linear(x, weight, out, count, "silu" if weight.gated else "none")

    return each_layer(layer, len(layers)), outs


def linear(format: str, gated: bool, sizes: Sizes) -> Iterator[Rows]:
    from specfast.kernels import tiles

    with open_engine(sizes, format) as engine:
        backend = engine.target.decoder.backend
        table = [_HEADER]
        layers = [
            [each.mlp.up] if gated else [each.mixer.qkv, each.mixer.out, each.mlp.down]
            for each in engine.target.decoder.weights.layers
        ]
        for key in sorted({tiles.linear_key(format != "bfloat16", gated, rows) for rows in sizes.tuned_rows}):
            choices = {
                each: patch.dict(tiles.LINEAR, {key: each})
                for each in _neighbours(tiles.LINEAR[key], key[2], gated)
            }
            best, *figures = _best(
                backend, choices, *_matmuls(backend, layers, key[2]), 3 * sizes.repeats - 2
            )
            table.append([f"{key}: LinearTile{tuple(best)},", *figures])
        yield table


def _whole_pass(
    target: Target, outputs: list[Any], others: list[Any]
) -> tuple[Callable[[], None], list[torch.Tensor]]:
    decoder = target.decoder
    decoder.batch.write(outputs, others)
    rows = bucket(target.backend, len(outputs) + len(others))
    ops = partial(verification_ops, decoder, target.pool, target.sampler, rows)
    return ops, [decoder.logits[: len(outputs)]]


def passes(sizes: Sizes) -> Iterator[Rows]:
    """Tunes attention and dependent launch by whole passes. All request slots get the same pages."""
    from specfast.kernels import tiles

    with open_engine(sizes, "bfloat16") as engine:
        target = engine.target
        table = [_HEADER]
        context = sizes.context
        best_of = partial(_best, target.decoder.backend, repeats=3 * sizes.repeats - 2)
        ChainPass(target, sizes.prompt + sizes.batch).run(1, context)
        tables = target.pool.cache.block_tables
        tables[1:] = tables[0]
        roots = [root_row(0, context + index, context, index) for index in range(sizes.batch)]
        *prefill, last = committed_rows([0] * sizes.prompt, sizes.prompt // 2, sizes.prompt)
        for rows in ((roots, []), ([last], prefill)):
            key = tiles.attention_key(sum(map(len, rows)))
            others = _attention_neighbours(tiles.ATTENTION[key])
            choices = {each: patch.dict(tiles.ATTENTION, {key: each}) for each in others}
            best, *figures = best_of(choices, *_whole_pass(target, *rows))
            table.append([f"{key}: AttentionTile{tuple(best)},", *figures])
        yield table
        now = tiles.DEPENDENT_LAUNCH
        switch = {each: patch.object(tiles, "DEPENDENT_LAUNCH", each) for each in (now, not now)}
        best, *figures = best_of(switch, *_whole_pass(target, roots[:1], []))
        yield [_HEADER, [f"DEPENDENT_LAUNCH = {best}", *figures]]


def most_fused_rows(gains: dict[int, float]) -> int:
    """Returns the limit that gains most, given the share of each bucket's time that fusing saves."""
    totals = {most: sum(gain for rows, gain in gains.items() if rows <= most) for most in (0, *gains)}
    return max(totals, key=totals.__getitem__)


def fusion(sizes: Sizes) -> Iterator[Rows]:
    """Times a pass of each bucket with an op in the matmul before it, and with the two apart."""
    from specfast.kernels import fused, tiles

    with open_engine(sizes, "bfloat16") as engine:
        target = engine.target
        backend = target.decoder.backend
        context = sizes.context
        ChainPass(target, sizes.prompt).run(1, context)
        buckets = [rows for rows in backend.buckets if context + rows <= sizes.prompt]
        table = [["op", "rows", "ms apart", "ms fused"]]
        limits = {}
        for op, most in (("add_norm", fused.MOST_NORM_ROWS), ("rope_store", buckets[-1])):
            gains = {}
            for rows in (each for each in buckets if each <= most):
                *prefill, last = committed_rows([0] * (context + rows), context, context + rows)
                choices = {limit: patch.dict(tiles.FUSED_ROWS, {op: limit}) for limit in (0, rows)}
                whole_pass = _whole_pass(target, [last], prefill)
                times, refused = _times(backend, choices, *whole_pass, 3 * sizes.repeats - 2)
                if rows not in times:  # No larger limit will do either.
                    table.append([op, str(rows), "", "changed a bit" if refused else "has no room"])
                    break
                gains[rows] = 1 - times[rows] / times[0]
                table.append([op, str(rows), *(f"{each * 1e3:.3f}" for each in times.values())])
            limits[op] = most_fused_rows(gains)
        yield table
        yield [_HEADER[:1], [f"FUSED_ROWS = {limits}"]]


STAGES: dict[str, Callable[[Sizes], Iterator[Rows]]] = {
    "tune-bfloat16": partial(linear, "bfloat16", False),
    "tune-bfloat16-gated": partial(linear, "bfloat16", True),
    "tune-int4": partial(linear, "int4", False),
    "tune-int4-gated": partial(linear, "int4", True),
    "tune-passes": passes,
    "tune-fusion": fusion,
}
