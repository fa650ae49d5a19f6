// The kernels on AVX-512 with VNNI, as on Cascade Lake, Zen 4 and their successors.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace specfast::avx512vnni {
constexpr int kFetchLevel = 2;  // on Zen 4, the first cache makes a few rows up to half as slow again
#include "avx512.h"

// On Zen 4, a broadcast in an instruction of its own takes a turn from the multiplies.
INLINE F32 mul_add_from(const float* a, F32 b, F32 c) {
#if defined(SPECFAST_EMULATED)
  return mul_add(splat(*a), b, c);
#else
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(b), "m"(*a));
  return c;
#endif
}

INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)four);
}
INLINE I32 nibbles(U32 codes, I32 four) { return add_bytes(I32{}, codes, four); }
INLINE I32 add_nibbles(I32 sum, U32 codes, I32 four) { return add_bytes(sum, codes, four); }
INLINE I32 nibbles_total(I32 sum) { return sum; }

#include "../kernels.h"
}  // namespace specfast::avx512vnni
END_TARGET

const specfast::Kernels* specfast::avx512vnni_kernels() {
  return avx512_kernels() && X86_HAS("avx512vnni") ? &avx512vnni::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx512vnni_kernels() { return nullptr; }
#endif
