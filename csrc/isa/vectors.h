// Vectors in the compiler's own notation, on which each instruction set builds.
// The set first defines kLanes (4, 8 or 16), kTileRows, the rows of sums that its registers hold,
// kByteOffset, which is added to each int8 code where the set multiplies unsigned by signed bytes, and
// kFetchLevel, the cache (1 or 2) into which it prefetches.
#pragma once

template <class T, int n = kLanes>
struct Lanes {
  typedef T Vector __attribute__((vector_size(n * sizeof(T))));
};
using F32 = Lanes<float>::Vector;
using I32 = Lanes<int32_t>::Vector;
using U32 = Lanes<uint32_t>::Vector;
using I16 = Lanes<int16_t, 2 * kLanes>::Vector;
using U16 = Lanes<uint16_t, 2 * kLanes>::Vector;

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)

template <class V>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE F32 splat(float x) { return x - F32{}; }  // adding would turn -0 into 0, and cost an instruction
INLINE I32 splat(int32_t x) { return x - I32{}; }
