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
INLINE Tile load_tile(const Bf16x2* from) {
  Tile x;
  EACH_VECTOR(v) x.vector[v] = from_brain(from, v);
  return x;
}

INLINE void store_tile(float* to, Tile x) { store(to, x); }
INLINE void store_tile(Half* to, Tile x) {
  EACH_VECTOR(v) to_half(to + v * kLanes, x.vector[v]);
}
INLINE void store_tile(Bf16x2* to, Tile x) {  // drops the low bits: round first
  Lanes<uint32_t, kTile / 2>::Vector halves[2];
  store(halves, x);
  store(to, halves[0] >> 16 | (halves[1] & 0xffff0000));
}

INLINE void prefetch(const void* base, int64_t bytes) {
  uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - kFetchLevel);
}

// These two are templates so that an instruction set's own function of the same name takes precedence.
template <class V>
INLINE F32 half_of(V pairs, bool odd) {
  return (F32)(odd ? pairs & 0xffff0000 : pairs << 16);
}
template <class V>
INLINE V mul_add_from(const float* a, V b, V c) {
  return mul_add(splat(*a), b, c);
}

// Rows of numbers in each of a few tiles. The strides count elements.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride, tile_stride = 0;
  T* at(int64_t row, int tile) const { return data + row * row_stride + tile * tile_stride; }
};

// In each tile, sums[r] += x[r][k] * w[k] for k = 0, 1, ... n - 1, in that order.
// Memory `ahead` bytes past the weights is fetched on the way.
template <int Rows, int Tiles = 1, class T>
INLINE void accumulate(Strided<const float> x, Strided<const T> w, int64_t n, Strided<float> sums,
                       int64_t ahead) {
  Tile held[Rows][Tiles];
  EACH(r, Rows) EACH(t, Tiles) held[r][t] = load_tile(sums.at(r, t));
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < n; k++) {
    Tile weights[Tiles];
    EACH(t, Tiles) prefetch(w.at(k, t), ahead), weights[t] = load_tile(w.at(k, t));
    EACH(r, Rows) EACH(t, Tiles) EACH_VECTOR(v) {
      held[r][t].vector[v] = mul_add_from(x.at(r, 0) + k, weights[t].vector[v], held[r][t].vector[v]);
    }
  }
  EACH(r, Rows) EACH(t, Tiles) EACH_VECTOR(v) store(sums.at(r, t) + v * kLanes, held[r][t].vector[v]);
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
