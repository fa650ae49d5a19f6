"""The formats that hold a checkpoint's own codes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from specfast.backends.formats import E2M1, FLOAT8, FLOAT32, MXFP4, NVFP4, TABLE4, WeightFormat
from tests.backends.helpers import activations, count, one_rounding, poisoned, rounded
from tests.backends.test_linear import unpack


def grouped(bits, dtype, size, scheme):
    return WeightFormat(bits, dtype, size, scheme, imported=True)


FORMATS = {
    "nf4": TABLE4,
    "fp8": FLOAT8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "gptq": grouped(4, torch.float16, 64, "zero_point"),
    "gptq 8": grouped(8, torch.float32, 32, "zero_point"),
    "w4a16": grouped(4, torch.float32, 64, "symmetric"),
    "awq": grouped(4, torch.bfloat16, 64, "zero_point"),
    "q8_0": grouped(8, torch.float16, 32, "symmetric"),
    "q4_1": grouped(4, torch.float16, 32, "offset"),
    "q4_k": grouped(4, torch.float16, 32, "nested"),
}


class Source:
    """Has random codes, and works their values out as the format's docstring says."""

    def __init__(self, format, channels, columns, table=None, order=None):
        self.shape, self.table, self.order = (channels, columns), table, order
        stored = columns if order is None else len(order)
        self._codes = torch.randint(2**format.bits, (channels, stored), dtype=torch.uint8)
        self._planes = [
            torch.randint(
                256 if format.scheme == "zero_point" else 64, (channels, -(-stored // span)), dtype=kind
            )
            if kind == torch.uint8
            else (
                torch.randn(channels, -(-stored // span))
                / 2**format.bits
                / (256 if format.scheme == "nested" else 8)
            ).to(kind)
            for kind, span in format.planes
        ]
        self.factors = 2.0 ** torch.randint(-15, -11, (channels,)) if format.factored else None
        if format.scheme == "float4":
            low, high = (1, 127) if format.factored else (115, 122)
            scales = torch.randint(low, high, self._planes[0].shape, dtype=torch.uint8)
            self._planes = [scales.view(format.dtype)]
        scale, *more = (
            each.double().repeat_interleave(span, 1)[:, :stored]
            for each, (_, span) in zip(self._planes, format.planes, strict=True)
        )
        if format.scheme == "float4":
            scale = scale * self.factors[:, None] if format.factored else 2 ** (scale - 127)
        if format.scheme == "float8":
            self._codes[self._codes & 127 == 127] = 1  # These would be NaN.
        codes = self._codes.long()
        values = {
            "symmetric": lambda: (codes - 2 ** (format.bits - 1)) * scale,
            "zero_point": lambda: (codes - more[0] * 2**format.bits / 256) * scale,
            "offset": lambda: codes * scale - more[0],
            "nested": lambda: codes * scale * more[1] - more[0] * more[2],
            "table": lambda: table[codes] * scale,
            "float8": lambda: self._codes.view(torch.float8_e4m3fn).double() * scale,
            "float4": lambda: torch.tensor(E2M1)[codes] * scale,
        }[format.scheme]().float()
        self._values = values if order is None else values[:, order.argsort()[-columns:]]

    def __getitem__(self, rows):
        return self._values[rows]

    def codes(self, rows):
        return self._codes[rows], [plane[rows] for plane in self._planes]


def sources(format, parts, channels, columns, order=None):
    table = torch.randn(16) if format == TABLE4 else None
    return [Source(format, channels, columns, table, order) for _ in range(parts)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_a_row_its_bits(backend, name, monkeypatch):
    if module := {"cpu": "backends.cpu.backend", "triton": "kernels.weights"}.get(backend.name):
        monkeypatch.setattr(f"specfast.{module}._SLAB", 100)  # several slabs
    format, x = FORMATS[name], activations(backend, 30, 160)
    parts = sources(format, 2, 75, 160)
    gate, up = (rounded(backend, part[:]) for part in parts)
    assert torch.equal(unpack(backend, backend.pack(parts[:1], format), 75, 160), gate)
    weight, whole = backend.pack(parts, format), poisoned(30, 75)
    backend.linear(x, weight, whole, count(30), "relu")
    expected = F.linear(x.double(), gate.double()).relu() * F.linear(x.double(), up.double())
    assert_close(whole, expected.float(), **one_rounding(backend))
    for rows in {"cpu": range(1, 14), "triton": (1,)}.get(backend.name, ()):
        backend.linear(x[-rows:], weight, out := poisoned(rows, 75), count(rows), "relu")
        assert torch.equal(out, whole[-rows:])


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("nf4", 4.5),
        ("fp8", 8.5),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("gptq", 4.375),
        ("awq", 4.625),
        ("q8_0", 8.5),
        ("q4_1", 5),
        ("q4_k", 5),
    ],
)
def test_the_bits_of_a_weight(cpu, name, bits):
    assert cpu.weight_bytes(1024, 1024, FORMATS[name]) * 8 / 1024**2 == bits


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("nf4", "fp8")])
def test_activations_of_8_bits(cpu, name):
    """These activations have 8 bits already, and are as large as a pair of them may be."""
    cpu.may_round = True
    x = torch.randint(-63, 64, (27, 160)).float()
    x[0], x[1], x[:, ::16], x[:, 1::16] = 63, -63, 127, 0
    x *= 2.0 ** torch.randint(-9, -5, (27, 5)).repeat_interleave(32, 1)
    (source,) = sources(FORMATS[name], 1, 75, 160)
    weight, whole = cpu.pack([source], FORMATS[name]), poisoned(27, 75)
    cpu.linear(x, weight, whole, count(27))
    assert_close(whole, F.linear(x.double(), source[:].double()).float(), **one_rounding(cpu))
    cpu.linear(x := torch.randn(27, 160), weight, whole, count(27))
    assert 0 < (whole - F.linear(x, source[:])).std() < whole.std() / 100
    for rows in range(1, 14):
        cpu.linear(x[-rows:], weight, out := poisoned(rows, 75), count(rows))
        assert torch.equal(out, whole[-rows:])


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_the_largest_fp4_products_do_not_overflow(cpu, name):
    cpu.may_round = True
    (source,), x = sources(FORMATS[name], 1, 16, 64), torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    source._codes[:8], source._codes[8:] = E2M1.index(6), E2M1.index(-6)
    weight = cpu.pack([source], FORMATS[name])
    cpu.linear(x, weight, out := poisoned(2, 16), count(2))
    assert_close(out, F.linear(x, unpack(cpu, weight, 16, 64)), rtol=0.01, atol=0)  # 63.5 rounds to 64.


def test_fp8_rounds_the_activations_only_where_the_processor_multiplies_bfloat16(cpu):
    cpu.may_round = True
    (source,), x = sources(FLOAT8, 1, 75, 160), torch.cat([torch.eye(160), torch.randn(9, 160)])
    cpu.linear(x, cpu.pack([source], FLOAT8), out := poisoned(169, 75), count(169))
    seen = x.bfloat16() if cpu.isa == "zen4" else x
    assert torch.equal(out[:160].T, source[:])
    assert_close(out, F.linear(seen.double(), source[:].double()).float(), **one_rounding(cpu))


def test_reordered_columns_and_channels_in_another_format(backend):
    order = torch.cat([torch.randperm(100), torch.full((28,), -1)])[torch.randperm(128)].int()
    (first,), rest, x = (
        sources(FORMATS["gptq"], 1, 21, 100, order),
        torch.randn(30, 100),
        activations(backend, 5, 100),
    )
    weight = replace(
        backend.pack([first], FORMATS["gptq"]), rest=backend.pack([rest], FLOAT32, torch.ones(1, 30))
    )
    backend.linear(x, weight, out := poisoned(5, 51), count(4))
    expected = F.linear(
        x[:4].double(),
        rounded(backend, torch.cat([first[:], rest])).double(),
        (torch.arange(51) > 20).double(),
    )
    assert_close(out[:4], expected.float(), **one_rounding(backend))
    assert out[4].isnan().all()
