// The kernels on AVX2 with FMA and F16C.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
#include <cpuid.h>

BEGIN_TARGET("avx2,fma,f16c")
namespace specfast::avx2 {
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
INLINE I32 from_uint8(const uint8_t* from) {
  return (I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
INLINE F32 look_up(const float* table, U32 codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<F32>(table), (__m256i)codes),
                          _mm256_permutevar8x32_ps(load<F32>(table + 8), (__m256i)codes), (F32)(codes << 28));
}

// A lane's sum is kept as two 16-bit halves, each of at most 16 products of 15 * 127.
INLINE I32 nibbles(U32 codes, I32 four) { return (I32)_mm256_maddubs_epi16((__m256i)codes, (__m256i)four); }
INLINE I32 add_nibbles(I32 sum, U32 codes, I32 four) {
  ADD_IN_PLACE("vpaddw", U16, sum, nibbles(codes, four));
  return sum;
}
INLINE I32 nibbles_total(I32 sum) { return (I32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
  ADD_IN_PLACE("vpaddd", U32, sum, nibbles_total(nibbles(codes, four)));
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::avx2
END_TARGET

const specfast::Kernels* specfast::avx2_kernels() {
  unsigned a, b, c, d;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  bool usable = f16c && X86_HAS("avx2") && X86_HAS("fma");
  return usable ? &avx2::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx2_kernels() { return nullptr; }
#endif
