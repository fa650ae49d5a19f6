// Stands in for the compiler's header: x86 intrinsics as plain C++, from SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Older releases of SIMDe have these only for half the width.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu8_epi32

template <class Out, class Part, class In, class Convert>
Out in_halves(In in, Convert convert) {
  Out out;
  for (size_t half = 0; half < 2; half++) {
    Part part = {};
    std::memcpy(&part, reinterpret_cast<char*>(&in) + half * sizeof in / 2, sizeof in / 2);
    auto converted = convert(part);
    std::memcpy(reinterpret_cast<char*>(&out) + half * sizeof out / 2, &converted, sizeof out / 2);
  }
  return out;
}

#define _mm512_cvtph_ps(x) in_halves<__m512, __m128i>(x, simde_mm256_cvtph_ps)
#define _mm512_cvtepu8_epi32(x) in_halves<__m512i, __m128i>(x, simde_mm256_cvtepu8_epi32)
#define _mm512_cvtps_ph(x, mode) \
  in_halves<__m256i, __m256>(x, [](__m256 part) { return simde_mm256_cvtps_ph(part, mode); })

// SIMDe rounds the product before it adds. The instruction rounds once, and integer.h relies on that.
inline __m512 fused_mul_add(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps fused_mul_add
