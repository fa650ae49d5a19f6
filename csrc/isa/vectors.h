// Eight-lane vectors in the compiler's own notation, on which each instruction set builds.
#pragma once

constexpr int kLanes = 8;
typedef float F32 __attribute__((vector_size(32)));
typedef int32_t I32 __attribute__((vector_size(32)));
typedef uint32_t U32 __attribute__((vector_size(32)));
typedef int16_t I16 __attribute__((vector_size(32)));
typedef uint16_t U16 __attribute__((vector_size(32)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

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

INLINE F32 splat(float x) { return F32{x, x, x, x, x, x, x, x}; }
INLINE I32 splat(int32_t x) { return I32{x, x, x, x, x, x, x, x}; }
