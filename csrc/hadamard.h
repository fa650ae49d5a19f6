// The Hadamard transform of a block's columns. It is orthogonal and its own inverse, so applied to
// both weights and activations it changes no product. But it spreads an outlier over the block, and
// then 8 bits are enough for the activations too.
#pragma once

#include "maths.h"

static_assert(kBlock == 64);
constexpr float kRotationScale = 1 / 8.f;  // one over the root of kBlock

// The stages that combine whole vectors. With a column in each vector, they are all there is.
template <int n>
INLINE void rotate_vectors(F32* x) {
  for (int i = 0; i < n; i++) x[i] *= kRotationScale;
  UNROLL for (int apart = n / 2; apart > 0; apart /= 2) EACH(i, n) {
    if (i & apart) continue;
    F32 a = x[i], b = x[i + apart];
    x[i] = a + b, x[i + apart] = a - b;
  }
}

// Each lane gets the value of lane `own ^ apart`.
template <int apart>
INLINE F32 exchange(F32 x) {
  F32 partners;
  EACH(i, kLanes) partners[i] = x[i ^ apart];
  return partners;
}

template <int apart = kLanes / 2>
INLINE F32 rotate_lanes(F32 x) {
  x = exchange<apart>(x) + select((lane_ids() & apart) != 0, -x, x);
  if constexpr (apart > 1) x = rotate_lanes<apart / 2>(x);
  return x;
}

INLINE void rotate_block(float* x) {
  F32 vectors[kBlock / kLanes];
  __builtin_memcpy(vectors, x, sizeof vectors);
  rotate_vectors<kBlock / kLanes>(vectors);
  EACH(v, kBlock / kLanes) store(x + v * kLanes, rotate_lanes(vectors[v]));
}
