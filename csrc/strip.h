// What all formats' matmuls share: a strip of tiles, its sums, and how far ahead its weights are fetched.
#pragma once

#include "tile.h"

// Bytes of weights fetched before their turn. On Zen 3, 512 slows four rows by a fifth and 4096
// slows one row by a twentieth. Into Zen 4's second cache, 2048 slows them by up to a fifth.
constexpr int64_t kAhead = 2048 * kFetchLevel;

// What one call of `multiply` works on: the same block of columns in each of kTiles tiles.
template <class Block>
struct Strip {
  const Block* first;
  int64_t stride;  // bytes from one tile to the next
  const float* table;
  Tile* sums;  // [rows][kTiles]
  int64_t rows;
  int64_t ahead = 0;  // bytes to prefetch from, set for each block

  const Block& operator[](int tile) const {
    return *reinterpret_cast<const Block*>(reinterpret_cast<const char*>(first) + tile * stride);
  }
  // Vectors are numbered on through the tiles.
  F32& sum(int64_t row, int v) const { return sums[row * kTiles + v / kVectors].vector[v % kVectors]; }

  // Block b of the strip's `blocks`. Near its end, each tile fetches the start of the one that will take its
  // place.
  Strip block(int64_t b, int64_t blocks, int64_t size = sizeof(Block)) const {
    const char* moved = reinterpret_cast<const char*>(first) + b * size;
    bool near_end = b * size + size / 2 + kAhead > blocks * size;
    int64_t skipped = near_end ? (kTiles - 1) * blocks * size : 0;
    return {reinterpret_cast<const Block*>(moved), stride, table, sums, rows, kAhead + skipped};
  }
  Strip from_row(int64_t row) const { return {first, stride, table, sums + row * kTiles, rows - row, ahead}; }
};
