// The kernels on AVX2 with FMA and F16C.
#include "../ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace specfast::avx2 {
constexpr int kLanes = 8, kTileRows = 6;  // twelve sums, two weights and a broadcast fill the registers
#include "vectors.h"

INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(I32 mask) { return _mm256_movemask_ps((F32)mask) != 0; }
INLINE F32 from_half(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void to_half(Half* to, F32 x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE F32 from_brain(const BrainPair* from, int v) {
  return (F32)(v ? load<U32>(from) & 0xffff0000 : load<U32>(from) << 16);
}
INLINE I16 from_int8(const int8_t* from) { return (I16)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
INLINE I32 from_uint8(const uint8_t* from) {
  return (I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
INLINE F32 look_up(const float* table, U32 codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<F32>(table), (__m256i)codes),
                          _mm256_permutevar8x32_ps(load<F32>(table + 8), (__m256i)codes), (F32)(codes << 28));
}

// Without the asm, GCC regroups a chain of these additions and spills, or copies each sum.
INLINE I32 add_word_pairs(I32 sum, I16 a, I16 b) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}
INLINE I16 add_byte_pairs(I16 sum, U16 a, I16 b) {
  sum += (I16)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sum));
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const specfast::Kernels* specfast::avx2_kernels() {
  unsigned a, b, c, d;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  bool usable = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return usable ? &avx2::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx2_kernels() { return nullptr; }
#endif
