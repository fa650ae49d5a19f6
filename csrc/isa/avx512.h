// The primitives that the AVX-512 sets share.
#pragma once

constexpr int kLanes = 16, kTileRows = 12, kByteOffset = 128;
#include "vectors.h"

INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(I32 mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
INLINE F32 from_half(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void to_half(Half* to, F32 x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE F32 from_brain(const Bf16x2* from, int) {
  // Four channels' bytes within their sixteen, from the low halves and from the high. 0x80 gives a zero.
  I32 bytes = {0x01008080, 0x05048080, 0x09088080, 0x0d0c8080, 0x01008080, 0x05048080,
               0x09088080, 0x0d0c8080, 0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080,
               0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080};
  return (F32)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(load<__m256i>(from)), (__m512i)bytes);
}
INLINE I32 from_uint8(const uint8_t* from) { return (I32)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE F32 look_up(const float* table, U32 codes) {
  return _mm512_permutexvar_ps((__m512i)codes, load<F32>(table));
}
INLINE U32 float4_levels(U32 codes) {
  return (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kFloat4Levels)), (__m512i)codes);
}
