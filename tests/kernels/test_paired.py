"""The PTX that unpacks two weights at once, run by a small evaluator, since the interpreter cannot run it."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specfast.backends.formats import E2M1, INT4, INT8
from tests.backends.test_imported import FORMATS, grouped, sources
from tests.kernels.interpreter import interpreting

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from specfast.kernels import paired, unpack, weights  # noqa: E402

pytestmark = pytest.mark.oldest

BFLOAT16, FLOAT16 = torch.bfloat16, torch.float16
SLICES = [(4, 0), (4, 1), (4, 2), (4, 3), (8, 0), (8, 1)]


def halves(words, dtype):
    return torch.stack([words & 0xFFFF, words >> 16]).to(torch.int16).view(dtype).double()


def pair(numbers, dtype):
    """Rounds two doubles into one register. PyTorch would round to float32 on the way to float16."""
    rounded = torch.from_numpy(numbers.numpy().astype(np.float16)) if dtype == FLOAT16 else numbers.to(dtype)
    low, high = rounded.view(torch.int16).long() & 0xFFFF
    return low | high << 16


def lop3(a, b, c, table):
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
    ]
    return sum(terms) & 0xFFFFFFFF


def prmt(a, b, selectors):
    """Each nibble picks one of the eight bytes, or with its highest bit that byte's sign."""
    result = 0
    for place in range(4):
        selector = int(selectors) >> 4 * place
        byte = (b if selector & 4 else a) >> 8 * (selector & 3) & 0xFF
        result |= ((byte >> 7) * 0xFF if selector & 8 else byte) << 8 * place
    return result


def from_e4m3(a):
    return pair(torch.stack([a & 0xFF, a >> 8]).to(torch.uint8).view(torch.float8_e4m3fn).double(), FLOAT16)


def fma(dtype):
    return lambda a, b, c: pair(halves(a, dtype) * halves(b, dtype) + halves(c, dtype), dtype)


OPS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shr.b32": lambda a, count: a >> count,
    "shl.b32": lambda a, count: a << count & 0xFFFFFFFF,
    "mul.lo.u32": lambda a, b: a * b & 0xFFFFFFFF,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "cvt.rn.f16x2.e4m3x2": from_e4m3,
    "fma.rn.bf16x2": fma(BFLOAT16),
    "fma.rn.f16x2": fma(FLOAT16),
    "mul.rn.f16x2": lambda a, b: pair(halves(a, FLOAT16) * halves(b, FLOAT16), FLOAT16),
}


def evaluate(ptx, *inputs):
    registers = {f"${index}": each for index, each in enumerate(inputs, start=1)}
    for statement in ptx.strip("{ ;}").split("; "):
        name, result, *operands = re.split(",? ", statement)
        if result[0] == "{":  # It splits a register into its halves.
            low, high = result.strip("{}").split(",")
            registers[low], registers[high] = registers[operands[0]] & 0xFFFF, registers[operands[0]] >> 16
        elif name != ".reg":
            values = [torch.tensor([int(x, 0)]) if x[0].isdigit() else registers[x] for x in operands]
            registers[result] = OPS[name](*values)
    return registers["$0"]


def cases(bits, index, *others):
    """Returns registers with each code among random others, beside each of the other operands' values.

    It also returns the codes and those values, each as two halves.
    """
    torch.manual_seed(0)
    product = torch.cartesian_prod(torch.arange(2.0**bits).double(), *(each.double() for each in others))
    codes, *values = (torch.stack([each, each.flip(0)]) for each in product.view(len(product), -1).T)
    mask = (2**bits - 1) << bits * index
    low, high = torch.randint(1 << 16, codes.shape) & ~mask | codes.long() << bits * index
    return low | high << 16, codes, *values


@pytest.mark.parametrize(("bits", "index"), SLICES)
def test_every_code_zero_point_and_mantissa_in_bfloat16(bits, index):
    zeros = torch.arange(256) / 16 if bits == 4 else torch.tensor([128.0])
    stored, codes, zero, scale = cases(bits, index, zeros, torch.arange(128, 256) / 2**14)
    ptx = paired._integers_in_bfloat16(bits, index)
    found = evaluate(ptx, stored, pair(scale, BFLOAT16), pair(-zero, BFLOAT16))
    assert torch.equal(halves(found, BFLOAT16), ((codes - zero) * scale).bfloat16().double())


@pytest.mark.parametrize(("bits", "index"), SLICES)
def test_every_code_and_zero_point_is_exact_in_float16(bits, index):
    stored, codes, zero = cases(bits, index, torch.arange(256) * 2**bits / 256)
    plain = evaluate(paired._subnormal_codes(bits, index), stored)
    assert torch.equal(halves(plain, FLOAT16) * paired._subnormal_unit(bits, index), codes)
    operands = stored, pair(-zero / 512, FLOAT16), pair(torch.ones_like(zero), FLOAT16)
    for scaled, unit in ((False, 512), (True, 1)):
        found = evaluate(paired._integers_in_float16(bits, index, scaled), *operands)
        assert torch.equal(halves(found, FLOAT16) * unit, codes - zero)


@pytest.fixture
def chip(request, monkeypatch):
    capability = SimpleNamespace(cuda_capability_geq=lambda *wanted: request.param >= wanted)
    monkeypatch.setattr(paired, "target_info", capability)


@pytest.mark.parametrize("chip", [(8, 0), (9, 0)], indirect=True)
@pytest.mark.parametrize("index", [0, 1])
def test_every_fp8_code(chip, index):
    stored, codes = cases(8, index)
    expected = codes.to(torch.uint8).view(torch.float8_e4m3fn).double()
    found = halves(evaluate(paired._float8_in_float16(index), stored), FLOAT16) * paired._float8_unit()
    assert torch.equal(found[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("index", range(4))
def test_every_fp4_code_and_scale(index):
    e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    stored, codes, scale = cases(4, index, torch.cat([e4m3, 2.0 ** torch.arange(-127, 126).double()]))
    found = evaluate(paired._float4_in_bfloat16(index), stored, pair(scale, BFLOAT16))
    assert torch.equal(halves(found, BFLOAT16), torch.tensor(E2M1)[codes.long()] * scale)


def inline_asm(ptx, constraints, operands, dtype, is_pure, pack):
    """Stands in for `tl.inline_asm_elementwise`, with operands of 16 bits."""
    from triton.runtime.interpreter import TensorHandle

    assert pack == 2 and constraints == "=r" + ",r" * len(operands)
    arrays = np.broadcast_arrays(*(each.handle.data.view(np.uint16) for each in operands))
    registers = [torch.from_numpy(each.copy().view(np.uint32).astype(np.int64)).flatten() for each in arrays]
    result = evaluate(ptx, *registers).numpy().astype(np.uint32).reshape(len(arrays[0]), -1)
    data = result.view(np.float16 if dtype == tl.float16 else np.uint16)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def fused_multiply_add(a, b, c):
    return type(c)((a.data.astype(np.float64) * b.data + c.data).astype(np.float32), c.dtype.scalar)


@triton.jit
def _unpack_block(out, values, words, LAYOUT: tl.constexpr):
    channel = tl.arange(0, LAYOUT.tile)
    for index in tl.static_range(LAYOUT.block // LAYOUT.slice):
        w = unpack.unpack(values, words, None, channel * 0, channel, 0, index, out.dtype.element_ty, LAYOUT)
        tl.store(out + channel[:, None] * LAYOUT.block + index * LAYOUT.slice + tl.arange(0, LAYOUT.slice), w)


PAIRED = {name: format for name, format in FORMATS.items() if format.scheme != "table"} | {
    "int4": grouped(4, INT4.dtype, INT4.group_size, INT4.scheme),
    "int8": grouped(8, INT8.dtype, INT8.group_size, INT8.scheme),
    "w4a16 in bfloat16": grouped(4, torch.bfloat16, 64, "symmetric"),
    "gptq 8 in bfloat16": grouped(8, torch.bfloat16, 32, "zero_point"),
    "awq in float32": grouped(4, torch.float32, 64, "zero_point"),
}


@pytest.mark.parametrize("chip", [(9, 0)], indirect=True)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, torch.float32], ids=str)
@pytest.mark.parametrize("name", PAIRED)
def test_a_gpu_rounds_each_formats_weights_once(chip, name, dtype, monkeypatch):
    """The interpreter takes a GPU's path through `unpack`, from the packed block to the weights."""
    torch.manual_seed(0)
    format = PAIRED[name]
    (source,) = sources(format, 1, weights.TILE, weights.BLOCK)
    weight = weights.pack([source], format, dtype=dtype, device=torch.device("cpu"))
    out = torch.empty(source.shape, dtype=dtype)
    with interpreting(), monkeypatch.context() as patched:
        patched.setattr(unpack, "INTERPRETED", False)
        patched.setattr(tl, "inline_asm_elementwise", inline_asm)
        patched.setattr("triton.runtime.interpreter.interpreter_builder.create_fma", fused_multiply_add)
        _unpack_block[(1,)](out, weight.values, weight.scales, weights.layout_of(format))
    expected = source[:] / source.factors[:, None] if format.factored else source[:]
    assert torch.equal(out, expected.to(dtype))
