// The kernels on AVX-512 with VNNI, as on Cascade Lake, Zen 4 and their successors.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace specfast::avx512vnni {
#include "avx512.h"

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
