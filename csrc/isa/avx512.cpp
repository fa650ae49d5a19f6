// The kernels on AVX-512 as Skylake has it: F, BW, DQ and VL.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
namespace specfast::avx512 {
constexpr int kFetchLevel = 1;
#include "avx512.h"

// The byte products work as those of avx2.cpp do.
INLINE I32 nibbles(U32 codes, I32 four) { return (I32)_mm512_maddubs_epi16((__m512i)codes, (__m512i)four); }
INLINE I32 add_nibbles(I32 sum, U32 codes, I32 four) {
  ADD_IN_PLACE("vpaddw", U16, sum, nibbles(codes, four));
  return sum;
}
INLINE I32 nibbles_total(I32 sum) { return (I32)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
  ADD_IN_PLACE("vpaddd", U32, sum, nibbles_total(nibbles(codes, four)));
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::avx512
END_TARGET

const specfast::Kernels* specfast::avx512_kernels() {
  bool usable = X86_HAS("avx512f") && X86_HAS("avx512bw") && X86_HAS("avx512dq") && X86_HAS("avx512vl");
  return usable ? &avx512::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx512_kernels() { return nullptr; }
#endif
