// The kernels on 64-bit Arm with the dot product extension, as on Apple's chips and Graviton 2 and later.
#include "../ops.h"
#include "target.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif

// The compilers differ in how code may use an extension that the whole build does not.
#if defined(__clang__)
#define SDOT "sdot"
BEGIN_TARGET("dotprod")
#else
#define SDOT ".arch armv8.2-a+dotprod\n\tsdot"
#endif
namespace specfast::neon {
constexpr int kLanes = 4, kTileRows = 6, kByteOffset = 0;  // 24 sums, four weights and a broadcast
constexpr int kFetchLevel = 1;
#include "vectors.h"

INLINE F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE bool any(I32 mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE F32 from_half(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void to_half(Half* to, F32 x) { store(to, vcvt_f16_f32(x)); }
INLINE F32 from_brain(const Bf16x2* from, int v) {
  U32 pairs = load<U32>(from + v % 2 * kLanes);
  return (F32)(v / 2 ? pairs & 0xffff0000 : pairs << 16);
}
INLINE I32 from_uint8(const uint8_t* from) {
  return (I32)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}
INLINE F32 look_up(const float* table, U32 codes) {
  U32 bytes = (codes & 15) * 0x04040404 + 0x03020100;
  return (F32)vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), (uint8x16_t)bytes);
}
INLINE U32 float4_levels(U32 codes) { return (U32)vqtbl1q_u8(vld1q_u8(kFloat4Levels), (uint8x16_t)codes); }

constexpr bool kNarrowPairs = false;
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
  asm(SDOT " %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(four));
  return sum;
}

#include "../kernels.h"
}  // namespace specfast::neon
#if defined(__clang__)
END_TARGET
#endif

const specfast::Kernels* specfast::neon_kernels() {
#if defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD)
  return &neon::kKernels;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &neon::kKernels : nullptr;
#else
  return nullptr;
#endif
}
#else
const specfast::Kernels* specfast::neon_kernels() { return nullptr; }
#endif
