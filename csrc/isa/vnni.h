// The byte products that both VNNI sets share.
#pragma once

#include "avx512.h"

constexpr bool kNarrowPairs = false;
INLINE I32 add_bytes(I32 sum, U32 codes, I32 four) {
#if defined(SPECFAST_EMULATED)
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)four);
#else
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(four));  // as ADD_IN_PLACE
  return sum;
#endif
}
INLINE I32 nibbles(U32 codes, I32 four) { return add_bytes(I32{}, codes, four); }
INLINE I32 add_nibbles(I32 sum, U32 codes, I32 four) { return add_bytes(sum, codes, four); }
INLINE I32 nibbles_total(I32 sum) { return sum; }
