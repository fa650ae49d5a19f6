"""How a kernel reads a weight that `weights.pack` has laid out."""

import triton
import triton.language as tl

from specfast.kernels.common import INTERPRETED, narrow
from specfast.kernels.paired import weights_of


@triton.jit
def _e4m3(top: tl.tensor) -> tl.tensor:
    """Reads an int32's highest byte as FP8. Its bits make the float32 of its value over 2¹²⁰."""
    return ((top >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120  # The mask is 0x87F00000.


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    """Reads codes as FP4. Their bits make the float32 of their value over 2¹²⁶."""
    return ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _scale(words: tl.tensor, group: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Loads one group's scale for each channel, as float32."""
    if LAYOUT.scale == "float32":
        scale = tl.load(words + group * LAYOUT.tile).to(tl.float32, bitcast=True)
    elif LAYOUT.scale == "uint8":
        exponent = (tl.load(words + group // 4 * LAYOUT.tile) >> (group % 4 * 8)) & 0xFF
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2⁻¹²⁷ is subnormal.
    elif LAYOUT.scale == "float8_e4m3fn":
        scale = _e4m3(tl.load(words + group // 4 * LAYOUT.tile) << (24 - group % 4 * 8))
    else:
        half = tl.load(words + group // 2 * LAYOUT.tile) >> (group % 2 * 16)
        if LAYOUT.scale == "bfloat16":
            scale = (half << 16).to(tl.float32, bitcast=True)
        else:
            scale = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return scale


@triton.jit
def _byte(word: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """Loads one group's byte for each channel, as float32."""
    return ((tl.load(word) >> (8 * group)) & 0xFF).to(tl.float32)


@triton.jit
def _grid(words: tl.tensor, group: tl.constexpr, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads one group's scale for each channel, and its zero point or its offset."""
    second = words + LAYOUT.scale_words * LAYOUT.tile
    if LAYOUT.scheme == "nested":
        scale = _byte(second + LAYOUT.tile, group) * _scale(words, group // 2, LAYOUT)
        shift = _byte(second + 2 * LAYOUT.tile, group) * _scale(second, group // 2, LAYOUT)
    else:
        scale = _scale(words, group, LAYOUT)
        if LAYOUT.scheme == "offset":
            shift = _scale(second, group, LAYOUT)
        elif LAYOUT.scheme == "zero_point":
            shift = _byte(second, group) * (2.0**LAYOUT.bits / 256)
        else:
            shift = tl.full(scale.shape, 2.0 ** (LAYOUT.bits - 1), tl.float32)
    return scale[:, None], shift[:, None]


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Gives each column of two groups its own group's number. A `tl.where` would go through shared memory."""
    CHANNELS: tl.constexpr = left.shape[0]
    both = tl.broadcast_to(tl.permute(tl.join(left, right), [0, 2, 1]), [CHANNELS, 2, GROUP])
    return tl.reshape(both, [CHANNELS, 2 * GROUP])


@triton.jit
def _by_formula(
    codes: tl.tensor, scale: tl.tensor, shift: tl.tensor, table: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Returns the weights in float32, one by one, as `WeightFormat` defines them."""
    if LAYOUT.scheme == "table":
        # A load for each weight would be prefetched into shared memory, so the table is gathered from.
        entries = tl.broadcast_to(tl.load(table + tl.arange(0, 16))[None, :], codes.shape[0], 16)
        w = tl.gather(entries, codes, 1) * scale
    elif LAYOUT.scheme == "float8":
        w = _e4m3(codes << 24) * scale
    elif LAYOUT.scheme == "float4":
        w = _e2m1(codes) * scale
    elif LAYOUT.scheme == "offset" or LAYOUT.scheme == "nested":
        w = codes.to(tl.float32) * scale - shift
    else:
        w = (codes.to(tl.float32) - shift) * scale
    return w


@triton.jit
def unpack(
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    first_block: tl.tensor,  # [channels], in 64 bits
    within: tl.tensor,  # [channels]: each one's place in its tile
    block: tl.tensor,
    index: tl.constexpr,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns slice `index` of the block `block` after each channel's first, as [channels, columns]."""
    columns = tl.arange(0, LAYOUT.slice)[None, :]
    own_values = values + (first_block * LAYOUT.tile + within)[:, None] * LAYOUT.slice + columns
    stored = tl.load(own_values + block * (LAYOUT.tile * LAYOUT.slice))
    if words is None:
        w = stored.to(dtype)
    else:
        WORDS: tl.constexpr = LAYOUT.words * LAYOUT.tile
        own_words = words + first_block * WORDS + within + block * WORDS
        GROUP: tl.constexpr = index * LAYOUT.slice // LAYOUT.group
        scale, shift = _grid(own_words, GROUP, LAYOUT)
        if LAYOUT.slice > LAYOUT.group:
            tl.static_assert(LAYOUT.slice == 2 * LAYOUT.group)
            next_scale, next_shift = _grid(own_words, GROUP + 1, LAYOUT)
            scale = _side_by_side(scale, next_scale, LAYOUT.group)
            shift = _side_by_side(shift, next_shift, LAYOUT.group)
        if INTERPRETED or LAYOUT.scheme == "table" or (LAYOUT.scheme == "float4" and dtype != tl.bfloat16):
            codes = (stored.to(tl.int32) >> (index * LAYOUT.bits)) & ((1 << LAYOUT.bits) - 1)
            w = narrow(_by_formula(codes, scale, shift, table, LAYOUT), dtype)
        else:
            w = weights_of(stored, scale, shift, index, dtype, LAYOUT)
    return w
