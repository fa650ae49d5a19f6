"""pack, embed, linear and add_norm against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from specfast.backends.base import Norm
from specfast.backends.formats import BFLOAT16, FLOAT32, FLOATS, INT4, INT8
from specfast.backends.quantize import quantized
from specfast.backends.state import Row
from tests.backends.helpers import (
    GPU,
    INTERPRETED,
    activations,
    count,
    make_batch,
    one_rounding,
    poisoned,
    rounded,
    tree_rows,
)

FORMATS = [*FLOATS.values(), INT8, INT4]


def unpack(backend, weight, channels, columns):
    out = poisoned(channels, columns)
    backend.embed(weight, make_batch([], [Row(token, 0, 0, 0) for token in range(channels)]), out)
    return out


def rotated(x):
    """The Hadamard transform of each 64 columns, with the additions in the C++ kernels' order."""
    x = F.pad(x.float(), (0, -x.shape[1] % 64)) / 8
    for apart in (32, 16, 8, 4, 2, 1):
        a, b = x.unflatten(1, (-1, 2, apart)).unbind(2)
        x = torch.stack([a + b, a - b], 2).flatten(1)
    return x


def rotates(backend, format):
    return (backend.name, format) == ("cpu", INT8)


def values_of(w, backend, format):
    if rotates(backend, format):
        return rotated(quantized(rotated(w), format))[:, : w.shape[1]]
    return quantized(w, format) if format.group_size else w.to(format.dtype).float()


def as_the_kernel_sees(x, backend, format):
    """For quantised weights, the C++ kernels round the activations to 8 bits."""
    if backend.name != "cpu" or not format.group_size:
        return x
    if format == INT8:
        groups = rotated(x).unflatten(1, (-1, 64))
        peak = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], -1)
    else:
        peak = groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peak = peak.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    seen = ((groups * (torch.tensor(127) / peak)).round() * (peak / 127)).flatten(1)
    return seen if format == INT8 else seen[:, : x.shape[1]]


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("format", [*FLOATS.values(), INT8])
def test_pack_keeps_the_values_of_its_format(backend, format, source, monkeypatch):
    if module := {"cpu": "backends.cpu.backend", "triton": "kernels.weights"}.get(backend.name):
        monkeypatch.setattr(f"specfast.{module}._SLAB", 100)  # several slabs
    w = (torch.randn(70, 150) * torch.logspace(-9, 3, 70)[:, None]).to(source)
    expected = values_of(w, backend, format)
    assert torch.equal(unpack(backend, backend.pack([w], format), 70, 150), rounded(backend, expected))


def test_int8_is_within_half_a_step():
    w = torch.randn(20, 64)
    assert ((quantized(w, INT8) - w).abs() <= w.abs().amax(1, keepdim=True) / 254 * 1.01).all()


def test_int4_follows_its_definition_and_beats_plain_rounding(tuned):
    w, importance = torch.randn(200, 150), torch.rand(150) * 10 + 0.1
    stored = unpack(tuned, tuned.pack([w], INT4, None, importance), 200, 150)
    assert (
        stored == rounded(tuned, quantized(w, INT4, importance))
    ).float().mean() > 0.99  # near ties may differ

    groups = w[:, :128].reshape(200, 4, 32)
    low, step = groups.amin(-1, True), (groups.amax(-1, True) - groups.amin(-1, True)) / 15
    plain = (((groups - low) / step).round() * step + low).flatten(1)
    errors = [((each[:, :128] - w[:, :128]).square() * importance[:128]).sum() for each in (stored, plain)]
    assert errors[0] < 0.9 * errors[1]


def test_int4_favours_important_columns(backend):
    w, importance = torch.randn(64, 64), torch.ones(64)
    importance[[5, 40]] = 1e4
    error = (unpack(backend, backend.pack([w], INT4, None, importance), 64, 64) - w).abs().mean(0)
    assert error[[5, 40]].max() < error.median() / 5


@pytest.mark.parametrize("format", [INT8, INT4])
def test_quantising_flat_groups(backend, format):
    w = torch.tensor([0.0, 1.0, -3.0, 1e-12, 1e12])[:, None].repeat(1, 64)
    assert_close(unpack(backend, backend.pack([w], format), 5, 64), w, rtol=0.01, atol=1e-20)


def test_int4_takes_less_than_five_bits(tuned):
    assert tuned.weight_bytes(1024, 1024, INT4) * 8 / 1024**2 == 4.75


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("channels", "columns"), [(1, 1), (37, 203), (80, 576)])
@pytest.mark.parametrize("parts", [1, 2])
def test_linear(backend, format, channels, columns, parts):
    matrices, bias = list(torch.randn(parts, channels, columns) / columns**0.5), torch.randn(parts, channels)
    weight = backend.pack(matrices, format, bias)
    if format == INT4:  # where near ties may fall either way
        stored = [unpack(backend, backend.pack([w], format), channels, columns) for w in matrices]
    elif rotates(backend, format):
        stored = [quantized(rotated(w), format) for w in matrices]
    else:
        stored = [rounded(backend, values_of(w, backend, format)) for w in matrices]
    x = activations(backend, 30, columns)
    seen = as_the_kernel_sees(x, backend, format).double()
    y = [F.linear(seen, w.double(), b.double()) for w, b in zip(stored, bias, strict=True)]
    expected = (F.silu(y[0]) * y[1] if parts == 2 else y[0]).float()
    for rows in (*range(14), 29) if backend.name == "cpu" else (0, 1, 29):
        out = poisoned(30, channels)
        backend.linear(x, weight, out, count(rows), "silu" if parts == 2 else "none")
        assert_close(out[:rows], expected[:rows], **one_rounding(backend))
        assert out[rows:].isnan().all()


@pytest.mark.parametrize("format", [INT8, INT4])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_do_not_overflow(cpu, format, sign):
    """The largest codes throughout: in every column, and in every other one."""
    x, w, out = torch.full((2, 256), float(sign)), torch.ones(16, 256), poisoned(2, 16)
    x[1, ::2] = 0
    if rotates(cpu, format):
        x, w = rotated(x), rotated(w)
    cpu.linear(x, cpu.pack([w], format), out, count(2))
    assert_close(out, sign * torch.tensor([[256.0], [128.0]]).expand(2, 16), rtol=0.01, atol=0)


def test_an_outlier_among_the_activations_does_not_drown_the_rest(cpu):
    w, x, out = torch.randn(64, 64), torch.randn(8, 64), poisoned(8, 64)
    x[:, 5] = 300  # unrotated, 8 bits would leave the others an error of 0.7 each, and a product 5
    weight = cpu.pack([w], INT8)
    cpu.linear(x, weight, out, count(8))
    assert (out - x @ unpack(cpu, weight, 64, 64).T).std() < 2


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", F.silu), ("relu", F.relu), ("gelu", lambda y: F.gelu(y, approximate="tanh"))],
)
def test_activations(backend, name, function):
    values = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-3e4, 3e4, math.nan])])
    x, out = rounded(backend, values)[:, None], poisoned(100, 1)
    backend.linear(x, backend.pack([torch.ones(1, 1)], FLOAT32), out, count(100), name)
    assert_close(out, function(x), equal_nan=True, **one_rounding(backend))


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_gets_the_same_bits_in_any_company(tuned, format):
    def linear(x):
        out = poisoned(len(x), 75)
        tuned.linear(x, weight, out, count(len(x)), "silu")
        return out

    weight, x = tuned.pack(list(torch.randn(2, 75, 203)), format), activations(tuned, 130, 203)
    whole = linear(x)
    for rows in range(1, 26) if tuned.name == "cpu" else (1, 2, 17, 33):  # every size of tile
        assert torch.equal(linear(x[-rows:]), whole[-rows:])
        assert torch.equal(linear(x[rows : rows + 1]), whole[rows : rows + 1])


@pytest.mark.parametrize("tuned", [INTERPRETED[0], GPU], indirect=True)
@pytest.mark.parametrize("format", [FLOAT32, INT4])
def test_no_choice_of_tiles_changes_a_bit_of_a_weight_in_segments(tuned, format, monkeypatch):
    from specfast.kernels import linear, tiles

    w, bias, x = torch.randn(130, 1024) / 32, torch.randn(1, 130), activations(tuned, 20, 1024)
    weight, results = tuned.pack([w], format, bias), []
    assert linear.segments_of(weight) == (2 if format == INT4 else 4)
    for tile in [(16, 64, 4, 2, True), (32, 64, 4, 2, False), (32, 128, 8, 2, True)]:
        monkeypatch.setattr(linear, "tiling", lambda *_, tile=tile: tiles.LinearTile(*tile))
        results.append(poisoned(20, 130))
        tuned.linear(x, weight, results[-1], count(20))
        assert not any(each.any() for key, each in tuned.buffers().items() if key[0] == "counters")
    assert all(torch.equal(each, results[0]) for each in results[1:])
    stored = unpack(tuned, weight, 130, 1024) if format == INT4 else rounded(tuned, w)
    assert_close(
        results[0], F.linear(x.double(), stored.double(), bias[0].double()).float(), **one_rounding(tuned)
    )


@pytest.mark.parametrize("format", FORMATS)
def test_nan_is_neither_lost_nor_spread(backend, format):
    w, x, out = torch.randn(20, 70), torch.randn(3, 70), poisoned(3, 20)
    w[4, 33] = x[1, 69] = math.nan
    backend.linear(x, backend.pack([w], format), out, count(3))
    assert torch.equal(out.isnan(), (x @ w.T).isnan())


def test_embed_reads_nodes_from_the_drafts_and_gives_zeros_for_unknown_ids(backend):
    table, out = activations(backend, 21, 9), poisoned(5, 9)
    root, *nodes = tree_rows([0, 0, 1], base=3, req_index=1)
    batch = make_batch([root._replace(token=20), *nodes], max_rows=5)
    batch.drafts[1, 1:4] = torch.tensor([7, 21, 0])
    backend.embed(backend.pack([table], FLOAT32), batch, out)
    assert torch.equal(out[:4], torch.stack([table[20], table[7], torch.zeros(9), table[0]]))
    assert out[4].isnan().all()


def test_embed_by_position(backend):
    table, out = activations(backend, 5, 9), poisoned(4, 9)
    backend.embed(backend.pack([table], FLOAT32), make_batch(tree_rows([0, 0, 1], base=3)), out, True)
    assert torch.equal(out, torch.stack([table[3], table[4], table[4], torch.zeros(9)]))


@pytest.mark.parametrize("width", [1, 70, 576])
@pytest.mark.parametrize(
    ("terms", "kind"), [(0, None), (0, "rms"), (1, "rms"), (1, "layer"), (3, "layer"), (2, None)]
)
def test_add_norm(backend, width, terms, kind):
    start, deltas = rounded(backend, torch.randn(9, width) + 2), activations(backend, terms, 9, width)
    (gain, bias), residual, out = torch.randn(2, width), start.clone(), poisoned(9, width)
    total = rounded(backend, sum(deltas, start))  # in this order
    norm, expected = {
        "rms": (Norm(gain, 0.01), F.rms_norm(total, [width], gain, 0.01)),
        "layer": (Norm(gain, 0.01, bias), F.layer_norm(total, [width], gain, bias, 0.01)),
        None: (None, total),
    }[kind]
    backend.add_norm(residual, deltas if terms else None, norm, out, count(7))
    assert torch.equal(residual, torch.cat([total[:7], start[7:]]))
    assert_close(out[:7], expected[:7], rtol=1.3e-6 + torch.finfo(backend.dtype).eps / 2, atol=1e-5)
    assert out[7:].isnan().all()


def test_bfloat16_activations_are_rounded_only_where_the_processor_multiplies_them(cpu):
    cpu.may_round = True
    x, w = torch.randn(27, 150), torch.randn(75, 150).bfloat16()
    weight, whole = cpu.pack([w], BFLOAT16), poisoned(27, 75)
    cpu.linear(x, weight, whole, count(27))
    seen = x.bfloat16() if cpu.isa == "zen4" else x
    assert_close(whole, F.linear(seen.double(), w.double()).float(), **one_rounding(cpu))
    for rows in range(1, 14):
        cpu.linear(x[-rows:], weight, out := poisoned(rows, 75), count(rows))
        assert torch.equal(out, whole[-rows:])
