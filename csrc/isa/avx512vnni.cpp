// The kernels on AVX-512 with VNNI, as on Cascade Lake and its successors.
#include "../ops.h"
#include "target.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace specfast::avx512vnni {
constexpr int kFetchLevel = 1;
#include "vnni.h"

#include "../kernels.h"
}  // namespace specfast::avx512vnni
END_TARGET

const specfast::Kernels* specfast::avx512vnni_kernels() {
  return avx512_kernels() && X86_HAS("avx512vnni") ? &avx512vnni::kKernels : nullptr;
}
#else
const specfast::Kernels* specfast::avx512vnni_kernels() { return nullptr; }
#endif
