"""Unpacks two weights at once, from the halves of a 32-bit register, with PTX.

Each weight is its format's formula, rounded once to the activations' type or by way of float32. All steps
before that are exact. An integer code is not converted: its bits are put where they make a 16-bit float.
"""

import triton
import triton.language as tl
from triton.language import target_info

from specfast.kernels.common import narrow


@triton.constexpr_function
def _ptx(*statements: str) -> str:
    return "{ .reg .b32 w, a, b; " + "; ".join(statements) + "; }"


@triton.constexpr_function
def _bfloat16_product(result: str, factor: str) -> str:
    """Multiplies `w`. It adds -0, since Ampere has only the fma."""
    return f"mov.b32 b, 0x80008000; fma.rn.bf16x2 {result}, w, {factor}, b"


@triton.constexpr_function
def _integers_in_bfloat16(bits: int, index: int) -> tl.constexpr:
    """Gives (code + $3) * $2, or for 8 bits (code - 128) * $2. Up to 7 bits become the mantissa of 128."""
    start = "mov.b32 a, 0x3F803F80", f"shr.b32 w, $1, {bits * index}"
    if bits == 4:
        codes = "lop3.b32 w, w, 0x000F000F, 0x43004300, 0xEA", "mov.b32 b, 0xC300C300"
        centred = *codes, "fma.rn.bf16x2 w, w, a, b", "fma.rn.bf16x2 w, w, a, $3"
        return _ptx(*start, *centred, _bfloat16_product("$0", "$2"))
    # The highest bit chooses between subtracting 128 and 256.
    codes = "lop3.b32 b, w, 0x00800080, 0xC380C380, 0x6A", "lop3.b32 w, w, 0x007F007F, 0x43004300, 0xEA"
    return _ptx(*start, *codes, "fma.rn.bf16x2 w, w, a, b", _bfloat16_product("$0", "$2"))


@triton.constexpr_function
def _masked(bits: int, index: int) -> tuple[str, ...]:
    """Leaves the codes alone in `w`, each in the low byte of its half."""
    if bits == 8:
        return (f"prmt.b32 w, $1, 0, {('0x4240', '0x4341')[index]}",)
    return f"shr.b32 w, $1, {index // 2 * 8}", f"and.b32 w, w, {('0x000F000F', '0x00F000F0')[index % 2]}"


@triton.constexpr_function
def _is_high_nibble(bits: int, index: int) -> bool:
    return bits == 4 and index % 2 == 1


@triton.constexpr_function
def _subnormal_codes(bits: int, index: int) -> tl.constexpr:
    """Gives the codes as subnormal float16, which must be multiplied by `_subnormal_unit`."""
    return _ptx(*_masked(bits, index), "mov.b32 $0, w")


@triton.constexpr_function
def _subnormal_unit(bits: int, index: int) -> float:
    return 2.0**20 if _is_high_nibble(bits, index) else 2.0**24


@triton.constexpr_function
def _integers_in_float16(bits: int, index: int, scaled: bool) -> tl.constexpr:
    """Gives code / 512 + $2, and if `scaled` that times 512 times $3. No float16 is as large as the unit."""
    unit_over_512 = "0x68006800" if _is_high_nibble(bits, index) else "0x78007800"
    centred = *_masked(bits, index), f"mov.b32 a, {unit_over_512}", "fma.rn.f16x2 w, w, a, $2"
    if not scaled:
        return _ptx(*centred, "mov.b32 $0, w")
    return _ptx(*centred, "mov.b32 b, 0x60006000", "mul.rn.f16x2 w, w, b", "mul.rn.f16x2 $0, w, $3")


@triton.constexpr_function
def _converts_float8() -> bool:
    return bool(target_info.cuda_capability_geq(8, 9))


@triton.constexpr_function
def _float8_in_float16(index: int) -> tl.constexpr:
    """Gives the codes' values, which must be multiplied by `_float8_unit`."""
    if _converts_float8():
        by_slice = ".reg .b16 h0, h1", "prmt.b32 w, $1, 0, 0x3120", "mov.b32 {h0,h1}, w"
        return _ptx(*by_slice, f"cvt.rn.f16x2.e4m3x2 $0, h{index}")
    signs_extended = f"prmt.b32 w, $1, 0, {('0xA280', '0xB391')[index]}"
    return _ptx(signs_extended, "shl.b32 w, w, 7", "and.b32 $0, w, 0xBF80BF80")


@triton.constexpr_function
def _float8_unit() -> float:
    return 1.0 if _converts_float8() else 256.0


@triton.constexpr_function
def _float4_in_bfloat16(index: int) -> tl.constexpr:
    """Gives the codes' values times $2.

    An integer product makes two copies of a code. One has its sign in the sign's place, and the other its
    three low bits where they make its value over 2¹²⁶.
    """
    copies = f"mul.lo.u32 w, w, {'0x0104' if _is_high_nibble(4, index) else '0x1040'}"
    values = "and.b32 w, w, 0x81C081C0", "mov.b32 a, 0x7E807E80", _bfloat16_product("w", "a")
    return _ptx(*_masked(4, index), copies, *values, _bfloat16_product("$0", "$2"))


@triton.jit
def weights_of(
    stored: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    index: tl.constexpr,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns the weights of a block's slice `index`. `shift` is the zero point or the offset."""
    BITS: tl.constexpr = LAYOUT.bits
    if LAYOUT.scheme == "float4":
        operands = [stored, (scale.to(tl.int32, bitcast=True) >> 16).to(tl.int16)]  # The rest is zero.
        w = tl.inline_asm_elementwise(_float4_in_bfloat16(index), "=r,r,r", operands, tl.bfloat16, True, 2)
    elif LAYOUT.scheme == "float8":
        codes = tl.inline_asm_elementwise(_float8_in_float16(index), "=r,r", [stored], tl.float16, True, 2)
        w = narrow(codes.to(tl.float32) * (scale * _float8_unit()), dtype)
    elif LAYOUT.scheme == "offset" or LAYOUT.scheme == "nested":
        w = narrow(_affine(stored, scale, shift, index, BITS), dtype)
    elif dtype == tl.bfloat16 and LAYOUT.scale == "bfloat16" and (BITS == 4 or LAYOUT.scheme == "symmetric"):
        operands = [stored, narrow(scale, tl.bfloat16), narrow(shift * -1, tl.bfloat16)]
        PTX: tl.constexpr = _integers_in_bfloat16(BITS, index)
        w = tl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, tl.bfloat16, True, 2)
    elif dtype == tl.float16 and LAYOUT.scale == "float16":
        operands = [stored, (shift * (-1 / 512)).to(tl.float16), scale.to(tl.float16)]
        SCALED: tl.constexpr = _integers_in_float16(BITS, index, True)
        w = tl.inline_asm_elementwise(SCALED, "=r,r,r,r", operands, tl.float16, True, 2)
    elif LAYOUT.scale == "float32" and LAYOUT.scheme == "zero_point":  # Here zero * scale would be rounded.
        operands = [stored, (shift * (-1 / 512)).to(tl.float16)]
        CENTRED: tl.constexpr = _integers_in_float16(BITS, index, False)
        codes = tl.inline_asm_elementwise(CENTRED, "=r,r,r", operands, tl.float16, True, 2)
        w = narrow(codes.to(tl.float32) * (scale * 512), dtype)
    else:
        w = narrow(_affine(stored, scale, shift * scale, index, BITS), dtype)
    return w


@triton.jit
def _affine(
    stored: tl.tensor, scale: tl.tensor, offset: tl.tensor, index: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Returns code * scale - offset, in float32."""
    codes = tl.inline_asm_elementwise(_subnormal_codes(BITS, index), "=r,r", [stored], tl.float16, True, 2)
    return tl.fma(codes.to(tl.float32), scale * _subnormal_unit(BITS, index), offset * -1)
