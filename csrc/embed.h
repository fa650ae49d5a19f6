// Reads each row's token, or its position, out of a packed weight, so that a tied head is stored once.
#pragma once

#include "float4.h"
#include "hadamard.h"
#include "imported.h"

INLINE float lane_of(Tile tile, int channel) { return tile.vector[channel / kLanes][channel % kLanes]; }

template <class Block>
float decode(const Block& block, const float*, int channel, int k) {
  return lane_of(load_tile(block.values[k]), channel);
}

inline float decode(const Bfloat16Block& block, const float*, int channel, int k) {
  return half_of(U32{} + block.pairs[k / 2][channel], k % 2)[0];
}

inline float decode(const Int8Block& block, const float*, int channel, int k) {
  return lane_of(load_tile(block.scales), channel) * int8_t(block.codes[k / 4][channel][k % 4] - kByteOffset);
}

inline float decode(const Int4Block& block, const float*, int channel, int k) {
  int code = block.codes[k / 8][channel][k % 4] >> (k & 4) & 15;
  return lane_of(load_tile(block.scales[k / kGroup]), channel) *
         (code - block.zeros[k / kGroup][channel] / 16.f);
}

inline float decode(const Table4Block& block, const float* table, int channel, int k) {
  return block.scales[channel] * table[block.codes[k / 8][channel] >> block.shift(k) & 15];
}

template <class Block>
void decode(const Weight& weight, const Block& block, int channel, float* values) {
  for (int k = 0; k < kBlock; k++) values[k] = decode(block, weight.table, channel, k);
  if constexpr (std::is_same_v<Block, Int8Block>) rotate_block(values);
}

template <int Bits>
void decode(const Weight& weight, const Codes<Bits>& block, int channel, float* values) {
  Float32Block wide;
  widen(weight.grouping, block, wide);
  decode(weight, wide, channel, values);
}

template <int Group>
void decode(const Weight& weight, const Float4Block<Group>& block, int channel, float* values) {
  Float32Block wide;
  widen(block, wide);
  decode(weight, wide, channel, values);
}

inline void decode(const Weight& weight, const Float8Block& block, int channel, float* values) {
  Float16Block wide;
  widen(block, wide, 0);
  decode(weight, wide, channel, values);
  for (int k = 0; k < kBlock; k++) values[k] *= kFloat8Scale * block.scales[channel];
}

inline void embed(Pool& pool, const Embed& op) {
  const Weight& weight = op.weight;
  auto body = [&](auto* type) {
    pool.run(*op.batch.count, 1, [&](int64_t r, int) {
      const Row& row = op.batch.rows[r];
      int64_t token = op.by_position ? row.position
                      : row.node     ? op.batch.drafts[row.req_index][row.node]
                                     : row.token;
      if (token < 0 || token >= weight.channels) return void(std::fill_n(op.out[r], weight.columns, 0.f));
      int64_t b = token / kTile * ceil_div(weight.columns, kBlock);
      for (int64_t first = 0; first < weight.columns; first += kBlock, b++) {
        float values[kBlock];
        decode(weight, *weight.block<const std::remove_pointer_t<decltype(type)>>(b), token % kTile, values);
        std::copy_n(values, std::min<int64_t>(kBlock, weight.columns - first), op.out[r] + first);
      }
      for (int64_t i = 0; weight.factors && i < weight.columns; i++) op.out[r][i] *= weight.factors[token];
    });
  };
  SPECFAST_WITH_BLOCK(weight, body)
}
