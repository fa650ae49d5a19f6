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
