// The kernels in plain C++, for any little-endian processor. This file defines what each
// primitive means.
#include "../ops.h"

namespace specfast::portable {
constexpr int kLanes = 4, kTileRows = 3, kByteOffset = 0;
constexpr int kFetchLevel = 1;
#include "vectors.h"

// a * b + c; an instruction set may round once or twice.
INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

// Returns (dot - kRounder) * scale. A set whose mul_add rounds once leaves this to integer.h.
INLINE F32 scaled_dot(I32 dot, F32 scale) { return ((F32)dot - kRounder) * scale; }

INLINE bool any(I32 mask) {
  int32_t bits = 0;
  for (int i = 0; i < kLanes; i++) bits |= mask[i];
  return bits != 0;
}

INLINE F32 from_half(const Half* from) {
  U32 half = __builtin_convertvector(load<Lanes<uint16_t>::Vector>(from), U32);
  U32 magnitude = (half & 0x7fff) << 13;
  U32 not_finite = (U32)((I32)(0x0f7fffff - magnitude) >> 31) & 0x7f800000;
  return (F32)((U32)((F32)magnitude * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
INLINE void to_half(Half* to, F32 x) {
  for (int i = 0; i < kLanes; i++) {
    float magnitude = std::fabs(x[i]);
    uint32_t bits = load<uint32_t>(&magnitude), half;
    if (!(magnitude < 65520.f))
      half = std::isnan(magnitude) ? 0x7e00 : 0x7c00;
    else if (magnitude < 0x1p-14f)
      half = std::lrint(magnitude * 0x1p24f);
    else
      half = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    to[i].bits = half | (((U32)x)[i] >> 16 & 0x8000);
  }
}

// Vector v of a tile in bfloat16.
INLINE F32 from_brain(const Bf16x2* from, int v) {
  U32 pairs = load<U32>(from + v % 2 * kLanes);
  return (F32)(v / 2 ? pairs & 0xffff0000 : pairs << 16);
}

INLINE I32 from_uint8(const uint8_t* from) {
  return __builtin_convertvector(load<Lanes<uint8_t>::Vector>(from), I32);
}

// One of 16 floats for each lane, by its lowest four bits.
INLINE F32 look_up(const float* table, U32 codes) {
  F32 values;
  for (int i = 0; i < kLanes; i++) values[i] = table[codes[i] & 15];
  return values;
}

// Replaces each byte, from 0 to 15, by its entry in kFloat4Levels.
INLINE U32 float4_levels(U32 codes) {
  using I8 = Lanes<int8_t, 4 * kLanes>::Vector;
  I8 low = (I8)codes & 7, negative = (I8)codes > 7;
  I8 size = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
  return (U32)(int8_t(kFloat4Zero) + ((size ^ negative) - negative));
}

// In each lane, the sum of the four products of its small codes and its signed bytes, kept as two 16-bit
// halves until nibbles_total makes a number of it. Only a set with kNarrowPairs has these three.
INLINE I32 nibbles(U32 codes, I32 four) {
  I16 even = ((I16)((U16)codes << 8) >> 8) * ((I16)((U16)four << 8) >> 8);
  return (I32)(even + ((I16)codes >> 8) * ((I16)four >> 8));
}
INLINE I32 add_nibbles(I32 sum, U32 codes, I32 four) { return (I32)((I16)sum + (I16)nibbles(codes, four)); }
INLINE I32 nibbles_total(I32 sum) { return ((I32)((U32)sum << 16) >> 16) + (sum >> 16); }

// Adds such products of 8-bit codes: unsigned if the set has a kByteOffset, else signed. Of `four`, neither
// the first two nor the last two add up to more than 128 in size, so two products fit in 16 bits.
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) { return sum + nibbles_total(nibbles(codes, four)); }

#include "../kernels.h"
}  // namespace specfast::portable

const specfast::Kernels* specfast::portable_kernels() { return &portable::kKernels; }
