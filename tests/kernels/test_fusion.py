"""Within a pass, a matmul takes in the op that follows it: with fewer launches, and the same bits."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch

from specfast.backends.base import Backend, Norm
from specfast.backends.formats import BFLOAT16, INT4
from specfast.backends.state import ForwardBatch, Row
from tests import tiny
from tests.backends.helpers import tree_rows
from tests.kernels.interpreter import watching_memory

pytest.importorskip("triton")
from specfast.backends.triton.backend import TritonBackend
from specfast.kernels import linear, tiles

pytestmark = pytest.mark.oldest
COLUMNS = 512  # Unquantised, these are two segments.
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@contextmanager
def launches(run=True):
    """Gives the names of the kernels that are launched."""
    kind, names = type(linear._linear), []
    launch = kind.run

    def counted(kernel, *arguments, **more):
        names.append(kernel.fn.__name__)
        return launch(kernel, *arguments, **more) if run else None

    with patch.object(kind, "run", counted):
        yield names


def watched(backend):
    return watching_memory() if backend.device.type == "cpu" else nullcontext()


def fused_and_apart(backend, ops, written, name):
    """Runs the ops in a pass and outside one, and asserts one launch and the same bits in `written`."""
    before, results = [each.clone() for each in written], []
    for run, count in ((backend.run, 1), (lambda ops: ops(), 2)):
        for tensor, start in zip(written, before, strict=True):
            tensor.copy_(start)
        with watched(backend), launches() as names:
            run(ops)
        assert len(names) == count and (names[0] == name) == (count == 1)
        assert not any(each.any() for key, each in backend.scratch.buffers.items() if key[0] == "counters")
        results.append([each.clone() for each in written])
    for start, one, other in zip(before, *results, strict=True):
        assert torch.equal(one, other) and not torch.equal(one, start)


@DTYPES
@pytest.mark.parametrize(
    ("kind", "format"), [("rms", BFLOAT16), ("layer", INT4), ("of the result", BFLOAT16)]
)
def test_a_norm_within_the_matmul_gives_the_same_bits(device, dtype, kind, format):
    torch.manual_seed(0)
    backend, width = TritonBackend(torch.device(device), dtype, None), 4000 if device == "cuda" else 150
    noise = partial(torch.randn, device=device)
    weight, count = backend.pack([noise(width, COLUMNS)], format), torch.tensor([3], device=device)
    x, (result, residual, out) = noise(4, COLUMNS).to(dtype), noise(3, 4, width).to(dtype)
    norm, scale = Norm(noise(width), 0.1, noise(width) if kind == "layer" else None), noise(1)

    def ops():
        backend.linear(x, weight, result, count)
        if kind == "of the result":
            backend.add_norm(result, None, norm, result, count)
        else:
            backend.add_norm(residual, result, norm, out, count, scale)

    fused_and_apart(
        backend, ops, [result] if kind == "of the result" else [residual, out], "_linear_add_norm"
    )


@pytest.mark.parametrize(
    ("size", "gains", "kv_heads", "tile", "dtype"),
    [
        (128, 2, 1, (16, 64, 4, 2, True), torch.float32),  # A head has two tiles,
        (128, 0, 1, (32, 128, 8, 2, False), torch.bfloat16),  # or is one,
        (24, 3, 4, (16, 64, 4, 2, True), torch.bfloat16),  # or ends within one.
        (32, 2, 0, (16, 64, 4, 2, False), torch.float32),
    ],
)
def test_rope_within_the_matmul_gives_the_same_bits(device, size, gains, kv_heads, tile, dtype, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "tiling", lambda *_: tiles.LinearTile(*tile))
    backend = TritonBackend(torch.device(device), dtype, None)
    noise, width = partial(torch.randn, device=device), (3 * kv_heads or 3) * size
    batch = ForwardBatch(40, 2, backend.device)
    batch.write(tree_rows([0, 0, 1], 9, req_index=1), [Row(0, 0, at, at) for at in range(15)])
    cache = backend.new_cache(2, max(kv_heads, 1), size, 2, torch.tensor([[1], [0]], device=device).int())
    weight = backend.pack([noise(width, COLUMNS)], BFLOAT16, noise(1, width))
    x, qkv = noise(40, COLUMNS).to(dtype), noise(40, width).to(dtype)
    rope, norm, scales = noise(16, size), Norm(noise(gains, size), 0.1) if gains else None, noise(16)

    def ops():
        backend.linear(x, weight, qkv, batch.count)
        backend.rope_store(qkv, rope, cache, 1, batch, norm, scales, queries_only=not kv_heads)

    cached = [cache.keys.zero_(), cache.values.zero_()] if kv_heads else []
    fused_and_apart(backend, ops, [qkv, *cached], "_linear_rope_store")


@pytest.mark.parametrize("format", [BFLOAT16, INT4])
@pytest.mark.parametrize("tile", [(16, 64, 4, 2, True), (16, 128, 8, 2, False)])
def test_fetching_ahead_stays_within_the_weight(device, format, tile, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "tiling", lambda *_: tiles.LinearTile(*tile))
    backend = TritonBackend(torch.device(device), torch.bfloat16, None)
    weight, count = backend.pack([torch.randn(130, COLUMNS)], format), torch.tensor([1], device=device)
    x, outs = torch.randn(1, COLUMNS, device=device).bfloat16(), torch.empty(2, 1, 130, device=device)
    for dependent, out in zip((False, True), outs, strict=True):
        monkeypatch.setattr(tiles, "DEPENDENT_LAUNCH", dependent)
        with watched(backend):
            backend.linear(x, weight, out, count)
    assert torch.equal(*outs)


def test_no_op_overtakes_a_matmul_that_is_held_back():
    backend = TritonBackend(torch.device("cpu"), torch.float32, None)
    weight, x = backend.pack([torch.ones(4, 4)], BFLOAT16), torch.ones(1, 4)
    others = {"weight_bytes", "cache_bytes", "pack", "new_cache", "capture", "close"}
    ops = {name for name, each in vars(Backend).items() if callable(each) and name[0] != "_"} - others

    def in_turn(op):
        backend.linear(x, weight, x, torch.tensor([1]))
        assert names == []
        with pytest.raises(TypeError):  # An op finds its arguments wrong only once it is its turn.
            op(None)
        assert names == ["_linear"]

    for name in ops - {"linear", "add_norm", "rope_store"}:
        with launches(run=False) as names:
            backend.run(partial(in_turn, getattr(backend, name)))
        assert names == ["_linear"]


@pytest.mark.parametrize(
    ("rows", "limits", "expected"),
    [
        (1, {}, 5),
        (4, {}, 5),
        (32, {}, 7),
        (512, {}, 8),
        (1, {"add_norm": 0, "rope_store": 0}, 8),
        (16, {"add_norm": 32}, 5),
        (32, {"add_norm": 32}, 7),  # These rows could be two tiles.
        (512, {"rope_store": 512}, 7),
    ],
)
def test_the_launches_of_a_llama_layer(open_engine, tmp_path, rows, limits, expected, monkeypatch):
    monkeypatch.setattr(tiles, "FUSED_ROWS", tiles.FUSED_ROWS | limits)

    def of_a_pass(layers):
        model = tiny.save_model(tmp_path / str(layers), num_hidden_layers=layers, max_position_embeddings=512)
        target = open_engine(model, draft=None, cuda_graphs=False).target
        with launches(run=False) as names:
            target.decoder.backend.run(partial(target.decoder.forward, target.pool.cache, rows))
        return len(names)

    assert of_a_pass(3) - of_a_pass(2) == expected
