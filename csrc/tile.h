// The floating-point inner loop of both the matmul and attention: a few rows times one tile.
#pragma once

#include "maths.h"

constexpr int kVectors = kTile / kLanes;
struct Tile {
  F32 vector[kVectors];
};
#define EACH_VECTOR(v) EACH(v, kVectors)

INLINE Tile load_tile(const float* from) {
  Tile x;
  EACH_VECTOR(v) x.vector[v] = load<F32>(from + v * kLanes);
  return x;
}
INLINE Tile load_tile(const Half* from) {
  Tile x;
  EACH_VECTOR(v) x.vector[v] = from_half(from + v * kLanes);
  return x;
}
INLINE Tile load_tile(const BrainPair* from) {
  Tile x;
  EACH_VECTOR(v) x.vector[v] = from_brain(from, v);
  return x;
}

INLINE void store_tile(float* to, Tile x) { store(to, x); }
INLINE void store_tile(Half* to, Tile x) {
  EACH_VECTOR(v) to_half(to + v * kLanes, x.vector[v]);
}
INLINE void store_tile(BrainPair* to, Tile x) {  // drops the low bits: round first
  Lanes<uint32_t, kTile / 2>::Vector halves[2];
  store(halves, x);
  store(to, halves[0] >> 16 | (halves[1] & 0xffff0000));
}

INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// sums[r] += x[r][k] * w[k] for k = 0, 1, ... n - 1, in that order. Strides count elements.
// Memory `ahead` bytes past the weights is fetched on the way.
template <int Rows, class T>
INLINE void accumulate(const float* x, int64_t x_stride, const T* w, int64_t w_stride, int64_t n, float* sums,
                       int64_t sums_stride, int64_t ahead) {
  Tile held[Rows];
  UNROLL for (int r = 0; r < Rows; r++) held[r] = load_tile(sums + r * sums_stride);
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < n; k++, w += w_stride) {
    prefetch(w, ahead);
    Tile weights = load_tile(w);
    UNROLL for (int r = 0; r < Rows; r++) {
      F32 value = splat(x[r * x_stride + k]);
      EACH_VECTOR(v) held[r].vector[v] = mul_add(value, weights.vector[v], held[r].vector[v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) EACH_VECTOR(v)
      store(sums + r * sums_stride + v * kLanes, held[r].vector[v]);
}

template <int Length = 1, class Body>
INLINE void with_length(int64_t first, int64_t length, const Body& body) {
  if constexpr (Length < kTileRows)
    if (length > Length) return with_length<Length + 1>(first, length, body);
  body(first, std::integral_constant<int, Length>());
}

// Cuts the rows into runs of at most kTileRows and calls body(first row, length) on each, the
// length as a compile-time constant. The last two runs are evened out: a lone row runs poorly.
template <class Body>
INLINE void for_row_runs(int64_t rows, const Body& body) {
  for (int64_t first = 0, length; first < rows; first += length) {
    int64_t left = rows - first;
    length = left <= kTileRows ? left : left < 2 * kTileRows ? (left + 1) / 2 : kTileRows;
    with_length(first, length, body);
  }
}
