// The kernels on AVX2 with FMA and F16C.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
#include <cpuid.h>

BEGIN_TARGET("avx2,fma,f16c")
namespace specfast::avx2 {
#include "avx2.h"

constexpr int kInt8Unroll = 1;  // Unrolled, the loop keeps its sums on the stack.

// A lane's sum is kept as two 16-bit halves. They hold 16 products of 15 * 127; inputs.h bounds FP4's.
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
