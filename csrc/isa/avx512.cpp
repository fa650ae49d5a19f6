// The kernels on AVX-512 as Skylake has it: F, BW, DQ and VL.
#include "../ops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

namespace specfast::avx512 {
constexpr int kLanes = 16, kTileRows = 12;
#include "vectors.h"

INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(I32 mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
INLINE F32 from_half(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void to_half(Half* to, F32 x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE F32 from_brain(const BrainPair* from, int) {
  // Four channels' bytes within their sixteen, from the low halves and from the high. 0x80 gives a zero.
  I32 bytes = {0x01008080, 0x05048080, 0x09088080, 0x0d0c8080, 0x01008080, 0x05048080,
               0x09088080, 0x0d0c8080, 0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080,
               0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080};
  return (F32)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(load<__m256i>(from)), (__m512i)bytes);
}
INLINE I16 from_int8(const int8_t* from) { return (I16)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
INLINE I32 from_uint8(const uint8_t* from) { return (I32)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE F32 look_up(const float* table, U32 codes) {
  return _mm512_permutexvar_ps((__m512i)codes, load<F32>(table));
}

INLINE I32 add_word_pairs(I32 sum, I16 a, I16 b) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));  // as in avx2.cpp
  return sum;
}
INLINE I16 add_byte_pairs(I16 sum, U16 a, I16 b) {
  sum += (I16)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sum));
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::avx512

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const specfast::Kernels* specfast::avx512_kernels() {
  bool usable = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return usable ? &avx512::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx512_kernels() { return nullptr; }
#endif
