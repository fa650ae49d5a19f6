// The floating-point inner loop of both the matmul and attention: a few rows times one tile.
#pragma once

#include "maths.h"

constexpr int kVectors = kTile / kLanes;
struct Tile {
  F32 vector[kVectors];
};
#define EACH_VECTOR(v) EACH(v, kVectors)

// Where a tile is one vector, two go side by side. They share each activation's broadcast, and on Skylake
// two streams of memory arrive a tenth faster than one. That changes no sum. Four side by side gain
// under 5% there.
constexpr int kTiles = kVectors == 1 ? 2 : 1;
constexpr int kWidth = kTiles * kVectors;  // vectors side by side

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

// The sums of a few rows in each of kTiles tiles, held in registers.
template <int Rows>
struct Sums {
  Tile held[Rows][kTiles];

  INLINE void read(Strided<float> from) {
    EACH(r, Rows) EACH(t, kTiles) held[r][t] = load_tile(from.at(r, t));
  }
  INLINE void write(Strided<float> to) const {
    EACH(r, Rows) EACH(t, kTiles) EACH_VECTOR(v) store(to.at(r, t) + v * kLanes, held[r][t].vector[v]);
  }

  // Row r adds x[r * RowStride + k * step] * w[k] for k = 0, 1, ... n - 1, in that order.
  // Memory ahead[tile] bytes past the weights is fetched on the way.
  template <int RowStride, class T>
  INLINE void add(const float* x, int64_t step, Strided<const T> w, int64_t n, const int64_t* ahead) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < n; k++) {
      Tile weights[kTiles];
      EACH(t, kTiles) prefetch(w.at(k, t), ahead[t]), weights[t] = load_tile(w.at(k, t));
      EACH(r, Rows) EACH(t, kTiles) EACH_VECTOR(v) {
        F32& sum = held[r][t].vector[v];
        sum = mul_add_from(x + r * RowStride + k * step, weights[t].vector[v], sum);
      }
    }
  }
};

template <int Most, int Length = 1, class Body>
INLINE void with_length(int64_t first, int64_t length, const Body& body) {
  if constexpr (Length < Most)
    if (length > Length) return with_length<Most, Length + 1>(first, length, body);
  body(first, std::integral_constant<int, Length>());
}

// Cuts the rows into runs of at most `Most` and calls body(first row, length) on each, the
// length as a compile-time constant. The last two runs are evened out: a lone row runs poorly.
template <int Most = kTileRows, class Body>
INLINE void for_row_runs(int64_t rows, const Body& body) {
  for (int64_t first = 0, length; first < rows; first += length) {
    int64_t left = rows - first;
    length = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
    with_length<Most>(first, length, body);
  }
}
