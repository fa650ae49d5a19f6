// The kernels in plain C++, for any little-endian processor. This file defines what each
// primitive means.
#include "../ops.h"

namespace specfast::portable {
constexpr int kLanes = 8, kTileRows = 6;
#include "vectors.h"

// a * b + c; an instruction set may round once or twice.
INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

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
    to[i].bits = half | (std::signbit(x[i]) ? 0x8000 : 0);
  }
}

// Vector v of a tile in bfloat16.
INLINE F32 from_brain(const BrainPair* from, int v) {
  return (F32)(v ? load<U32>(from) & 0xffff0000 : load<U32>(from) << 16);
}

INLINE I16 from_int8(const int8_t* from) {
  return __builtin_convertvector(load<Lanes<int8_t, 2 * kLanes>::Vector>(from), I16);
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

// Adds to each lane the two products of its signed 16-bit halves.
INLINE I32 add_word_pairs(I32 sum, I16 a, I16 b) {
  I32 low_a = (I32)((U32)a << 16) >> 16, low_b = (I32)((U32)b << 16) >> 16;
  return sum + low_a * low_b + ((I32)a >> 16) * ((I32)b >> 16);
}

// Adds to each lane the two products of its bytes, unsigned in a and signed in b.
INLINE I16 add_byte_pairs(I16 sum, U16 a, I16 b) {
  return sum + (I16)(a & 0xff) * ((I16)((U16)b << 8) >> 8) + (I16)(a >> 8) * (b >> 8);
}

#include "../kernels.h"
}  // namespace specfast::portable

const specfast::Kernels* specfast::portable_kernels() { return &portable::kKernels; }
