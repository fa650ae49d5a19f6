// avx512vnni.cpp tuned for AMD, and with dot products of bfloat16. The tuning gains 20 to 35% in Zen 4's
// matmul, but on Ice Lake a pass of one row takes 4% longer with it, and one of 48 rows 50% longer.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace specfast::zen4 {
constexpr int kFetchLevel = 2;  // prefetching into L1 makes a few rows up to 50% slower
#include "vnni.h"

// A broadcast in an instruction of its own takes a turn from the multiplies.
INLINE F32 mul_add_from(const float* a, F32 b, F32 c) {
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(b), "m"(*a));
  return c;
}

#include "../kernels.h"
#include "bf16.h"

constexpr Kernels kOwnKernels = [] {
  Kernels own = kKernels;
  own.linear = linear_with_dot_products;
  return own;
}();
}  // namespace specfast::zen4
END_TARGET

const specfast::Kernels* specfast::zen4_kernels() {
  return avx512vnni_kernels() && X86_HAS("avx512bf16") && __builtin_cpu_is("amd") ? &zen4::kOwnKernels
                                                                                  : nullptr;
}
#else
const specfast::Kernels* specfast::zen4_kernels() { return nullptr; }
#endif
