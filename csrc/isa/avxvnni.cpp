// The kernels on AVX2 with VNNI, as on Intel's desktop and laptop chips from Alder Lake on.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)  // GCC has it from 11 on, and Clang from 12.
#include <cpuid.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
namespace specfast::avxvnni {
#include "avx2.h"

constexpr bool kNarrowPairs = false;
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(four));  // The intrinsic copies each sum.
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::avxvnni
END_TARGET

const specfast::Kernels* specfast::avxvnni_kernels() {
  unsigned a, b, c, d;
  return avx2_kernels() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI) ? &avxvnni::kKernels
                                                                                        : nullptr;
}
#else
const specfast::Kernels* specfast::avxvnni_kernels() { return nullptr; }
#endif
