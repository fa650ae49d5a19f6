// Reads the blocks that hold a checkpoint's own codes: grouped integers, and FP8.
#pragma once

#include "tile.h"

// The values that the codes of one group stand for, in a vector of channels.
struct Grid {
  F32 scale, zero;
};

// Here weight = scale * code - zero. With `in_codes`, a format with a zero point has
// weight = scale * (code - zero). Without `Offsets`, the format must be symmetric.
template <int Bits, bool Offsets = true>
INLINE Grid read_grid(const Grouping& format, const Codes<Bits>* block, int g, int v, bool in_codes = false) {
  const uint8_t* planes = reinterpret_cast<const uint8_t*>(block + 1);
  const uint8_t* second = planes + format.scale_bytes();
  auto floats = [&](const uint8_t* plane, int at) __attribute__((always_inline)) {
    return format.half ? from_half(reinterpret_cast<const Half*>(plane) + at) : load<F32>(plane + 4 * at);
  };
  int at = (g & (format.groups - 1)) * kTile + v * kLanes;
  if (Offsets && format.scheme == Scheme::nested) {
    const uint8_t* small = second + format.scale_bytes() + at;
    return {floats(planes, v * kLanes) * to_float(from_uint8(small)),
            floats(second, v * kLanes) * to_float(from_uint8(small + format.groups * kTile))};
  }
  F32 scale = floats(planes, at), unit = in_codes ? splat(1.f) : scale;
  if (!Offsets || format.scheme == Scheme::symmetric) return {scale, unit * float(1 << (Bits - 1))};
  if (format.scheme == Scheme::offset) return {scale, floats(second, at)};
  return {scale, unit * (to_float(from_uint8(second + at)) * (Bits == 4 ? 1 / 16.f : 1))};
}

// Returns the codes of the columns from 4 * k on, one in each byte of a lane.
template <int Bits>
INLINE U32 four_codes(const Codes<Bits>& block, int k, int v) {
  U32 word = load<U32>(block.words[k * Bits / 8] + v * kLanes);
  return Bits == 8 ? word : word >> (k % 2 * 4) & 0x0f0f0f0f;
}

template <int Bits>
INLINE void widen(const Grouping& format, const Codes<Bits>& block, Float32Block& out) {
  for (int g = 0; g < kBlock / kGroup; g++)
    EACH_VECTOR(v) {
      auto [scale, zero] = read_grid(format, &block, g, v, true);
      for (int k = g * kGroup; k < (g + 1) * kGroup; k += 4) {
        U32 four = four_codes(block, k / 4, v);
        EACH(i, 4) {
          F32 code = to_float((I32)(four >> 8 * i & 255));
          store(out.values[k + i] + v * kLanes,
                format.scheme < Scheme::offset ? (code - zero) * scale : code * scale - zero);
        }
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
