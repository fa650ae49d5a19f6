// The floating-point inner loop of both the matmul and attention: a few rows times one tile.
#pragma once

#include "maths.h"

struct Tile {
  F32 half[2];
};

// Twelve sums, two weights and a broadcast fill AVX2's sixteen registers.
constexpr int kTileRows = 6;

INLINE Tile load_tile(const float* from) { return {{load<F32>(from), load<F32>(from + kLanes)}}; }
INLINE Tile load_tile(const Half* from) { return {{from_half(from), from_half(from + kLanes)}}; }
INLINE Tile load_tile(const BrainPair* from) {
  U32 pairs = load<U32>(from);
  return {{(F32)(pairs << 16), (F32)(pairs & 0xffff0000)}};
}

INLINE void store_tile(float* to, Tile x) { store(to, x); }
INLINE void store_tile(Half* to, Tile x) {
  to_half(to, x.half[0]);
  to_half(to + kLanes, x.half[1]);
}
INLINE void store_tile(BrainPair* to, Tile x) {  // drops the low bits: round first
  store(to, (U32)x.half[0] >> 16 | ((U32)x.half[1] & 0xffff0000));
}

INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// sums[r] += x[r][k] * w[k] for k = 0, 1, ... n - 1, in that order. Strides count elements.
// Memory `ahead` bytes past the weights is fetched on the way.
template <int Rows, class T>
INLINE void accumulate(const float* x, int64_t x_stride, const T* w, int64_t w_stride, int64_t n, float* sums,
                       int64_t sums_stride, int64_t ahead) {
  F32 low[Rows], high[Rows];
  UNROLL for (int r = 0; r < Rows; r++) {
    low[r] = load<F32>(sums + r * sums_stride);
    high[r] = load<F32>(sums + r * sums_stride + kLanes);
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < n; k++, w += w_stride) {
    prefetch(w, ahead);
    Tile weights = load_tile(w);
    UNROLL for (int r = 0; r < Rows; r++) {
      F32 value = splat(x[r * x_stride + k]);
      low[r] = mul_add(value, weights.half[0], low[r]);
      high[r] = mul_add(value, weights.half[1], high[r]);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    store(sums + r * sums_stride, low[r]);
    store(sums + r * sums_stride + kLanes, high[r]);
  }
}

// Cuts the rows into runs of at most kTileRows and calls body(first row, length) on each, the
// length as a compile-time constant. The last two runs are evened out: a lone row runs poorly.
template <class Body>
INLINE void for_row_runs(int64_t rows, const Body& body) {
  for (int64_t first = 0, length; first < rows; first += length) {
    int64_t left = rows - first;
    length = left <= kTileRows ? left : left < 2 * kTileRows ? (left + 1) / 2 : kTileRows;
    switch (length) {
      case 1: body(first, std::integral_constant<int, 1>()); break;
      case 2: body(first, std::integral_constant<int, 2>()); break;
      case 3: body(first, std::integral_constant<int, 3>()); break;
      case 4: body(first, std::integral_constant<int, 4>()); break;
      case 5: body(first, std::integral_constant<int, 5>()); break;
      default: body(first, std::integral_constant<int, kTileRows>());
    }
  }
}
