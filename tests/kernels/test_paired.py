"""The PTX that unpacks two weights at once, run by a small evaluator, since the interpreter cannot run it."""

import re

import pytest
import torch

pytest.importorskip("triton")
from specfast.kernels import weights

pytestmark = pytest.mark.oldest


def halves(words):
    return torch.stack([words & 0xFFFF, words >> 16]).to(torch.int16).view(torch.bfloat16).double()


def pair(low, high):
    low, high = (each.bfloat16().view(torch.int16).long() & 0xFFFF for each in (low, high))
    return low | high << 16


def lop3(a, b, c, table):
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
    ]
    return sum(terms) & 0xFFFFFFFF


OPS = {
    "mov.b32": lambda a: a,
    "shr.b32": lambda a, count: a >> count,
    "lop3.b32": lop3,
    "fma.rn.bf16x2": lambda a, b, c: pair(*(halves(a) * halves(b) + halves(c))),
}


def evaluate(ptx, *inputs):
    registers = {f"${index}": each for index, each in enumerate(inputs, start=1)}
    for statement in ptx.strip("{ ;}").split("; ")[1:]:
        name, result, *operands = re.split(",? ", statement)
        values = [torch.tensor([int(each, 0)]) if each[0].isdigit() else registers[each] for each in operands]
        registers[result] = OPS[name](*values)
    return halves(registers["$0"])


@pytest.mark.parametrize(("bits", "group"), [(4, 0), (4, 1), (4, 2), (4, 3), (8, 0), (8, 1)])
def test_every_code_zero_point_and_mantissa_gives_the_formulas_weight(bits, group):
    torch.manual_seed(0)
    zeros = torch.arange(256) / 16 if bits == 4 else torch.tensor([128.0])
    codes, zero, scale = torch.cartesian_prod(
        torch.arange(2.0**bits), zeros, torch.arange(128, 256) / 2**14
    ).T
    both, mask = torch.stack([codes, codes.flip(0)]), (2**bits - 1) << bits * group
    low, high = torch.randint(1 << 16, both.shape) & ~mask | both.long() << bits * group
    found = evaluate(weights._paired(bits, group), low | high << 16, pair(scale, scale), pair(-zero, -zero))
    assert torch.equal(found, ((both - zero) * scale).bfloat16().double())
