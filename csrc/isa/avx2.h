// The primitives that the sets of 256-bit vectors share.
#pragma once

constexpr int kLanes = 8, kTileRows = 6, kByteOffset = 128;  // twelve sums, two weights and a broadcast
constexpr int kFetchLevel = 1;
#include "vectors.h"

INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(I32 mask) { return _mm256_movemask_ps((F32)mask) != 0; }
INLINE F32 from_half(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void to_half(Half* to, F32 x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE F32 from_brain(const Bf16x2* from, int v) {
  return (F32)(v ? load<U32>(from) & 0xffff0000 : load<U32>(from) << 16);
}
// The mask is read from memory, since in a register it would push one of the twelve sums onto the stack.
INLINE F32 half_of(U32 pairs, bool odd) {
  static constexpr U32 mask = U32{} + 0xffff0000;
  if (!odd) return (F32)(pairs << 16);
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(mask));
  return (F32)pairs;
}
INLINE I32 from_uint8(const uint8_t* from) {
  return (I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
INLINE F32 look_up(const float* table, U32 codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<F32>(table), (__m256i)codes),
                          _mm256_permutevar8x32_ps(load<F32>(table + 8), (__m256i)codes), (F32)(codes << 28));
}
INLINE U32 float4_levels(U32 codes) {
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(kFloat4Levels)), (__m256i)codes);
}
