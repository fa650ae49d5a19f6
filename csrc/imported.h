// Reads the blocks that hold a checkpoint's own codes: grouped integers, and FP8.
#pragma once

#include "tile.h"

// For each kGroup columns of a grouped block, weight = scale * code - offset.
struct Grids {
  Tile scales[kBlock / kGroup], offsets[kBlock / kGroup];
};

// With `in_codes`, a format with a zero point gives that in place of its product with the scale.
INLINE Grids read_grids(const Grouping& format, const void* block, bool in_codes = false) {
  const uint8_t* planes = static_cast<const uint8_t*>(block) + format.code_bytes();
  const uint8_t* second = planes + format.scale_bytes();
  auto floats = [&](const uint8_t* plane, int at) __attribute__((always_inline)) {
    return format.half ? from_half(reinterpret_cast<const Half*>(plane) + at) : load<F32>(plane + 4 * at);
  };
  Grids grids;
  EACH(g, kBlock / kGroup) EACH_VECTOR(v) {
    F32 &scale = grids.scales[g].vector[v], &offset = grids.offsets[g].vector[v];
    if (g == format.groups) {
      scale = grids.scales[0].vector[v], offset = grids.offsets[0].vector[v];
      continue;
    }
    int at = g * kTile + v * kLanes;
    if (format.scheme == Scheme::nested) {
      const uint8_t* small = second + format.scale_bytes() + at;
      scale = floats(planes, v * kLanes) * to_float(from_uint8(small));
      offset = floats(second, v * kLanes) * to_float(from_uint8(small + format.groups * kTile));
      continue;
    }
    scale = floats(planes, at);
    F32 unit = in_codes ? splat(1.f) : scale;
    if (format.scheme == Scheme::symmetric)
      offset = unit * float(1 << (format.bits - 1));
    else if (format.scheme == Scheme::zero_point)
      offset = unit * (to_float(from_uint8(second + at)) * (format.bits == 4 ? 1 / 16.f : 1));
    else
      offset = floats(second, at);
  }
  return grids;
}

// Returns the codes of the columns from 4 * k on, one in each byte of a lane.
template <int Bits>
INLINE U32 four_codes(const Codes<Bits>& block, int k, int v) {
  U32 word = load<U32>(block.words[k * Bits / 8] + v * kLanes);
  return Bits == 8 ? word : word >> (k % 2 * 4) & 0x0f0f0f0f;
}

template <int Bits>
INLINE void widen(const Grouping& format, const Codes<Bits>& block, Float32Block& out) {
  Grids grids = read_grids(format, &block, true);
  for (int k = 0; k < kBlock; k += 4)
    EACH_VECTOR(v) {
      U32 four = four_codes(block, k / 4, v);
      F32 scale = grids.scales[k / kGroup].vector[v], offset = grids.offsets[k / kGroup].vector[v];
      EACH(i, 4) {
        F32 code = to_float((I32)(four >> 8 * i & 255));
        store(out.values[k + i] + v * kLanes,
              format.scheme < Scheme::offset ? (code - offset) * scale : code * scale - offset);
      }
    }
}

// E4M3's bits, moved one place to the right of the sign, are the float16 of its value over 256.
constexpr float kFloat8Scale = 256;

INLINE void widen(const Float8Block& block, Float16Block& out, int64_t ahead) {
  for (int i = 0; i < kBlock / 2 * kTile; i += 2 * kLanes) {
    const char* from = reinterpret_cast<const char*>(block.pairs) + 2 * i;
    if (i % 32 == 0) prefetch(from, ahead);
    U16 pairs = load<U16>(from);
    char* to = reinterpret_cast<char*>(out.values) + 2 * i;
    store(to, (U16)((I16)(pairs << 8) >> 1) & 0xbf80);
    store(to + sizeof out / 2, (U16)((I16)pairs >> 1) & 0xbf80);
  }
}
