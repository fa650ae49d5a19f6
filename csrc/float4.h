// Reads the blocks of MXFP4 and NVFP4.
#pragma once

#include "tile.h"

// weight = (level - kFloat4Zero) * read_scales * kFloat4Unit, and in NVFP4 times its channel's factor.
template <int Group>
constexpr float kFloat4Unit = Group == kMxGroup ? 0.5f : 128;

// E8M0 is a float's exponent. Its lowest value, 2 ** -127, is read as zero.
INLINE F32 read_scales(const Float4Block<kMxGroup>& block, int g, int v) {
  return (F32)((U32)from_uint8(block.scales[g] + v * kLanes) << 23);
}

// E4M3's bits, moved one place to the right of the sign, are the float16 of its value over 256.
INLINE F32 read_scales(const Float4Block<kNvGroup>& block, int g, int v) {
  using Halves = Lanes<uint16_t>::Vector;
  Halves halves = __builtin_convertvector(load<Lanes<int8_t>::Vector>(block.scales[g] + v * kLanes), Halves);
  halves = halves << 7 & 0xbf80;
  return from_half(reinterpret_cast<const Half*>(&halves));
}

template <int Group>
INLINE void widen(const Float4Block<Group>& block, Float32Block& out) {
  for (int g = 0; g < kBlock / Group; g++)
    EACH_VECTOR(v) {
      F32 scale = read_scales(block, g, v) * kFloat4Unit<Group>;
      for (int k = g * Group; k < (g + 1) * Group; k += 4) {
        U32 four = float4_levels(load<U32>(block.words[k / 8] + v * kLanes) >> (k & 4) & 0x0f0f0f0f);
        EACH(i, 4) {
          I32 level = (I32)(four >> 8 * i & 255);
          store(out.values[k + i] + v * kLanes, to_float(level - kFloat4Zero) * scale);
        }
      }
    }
}
