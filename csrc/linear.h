// out = x * weight^T + bias, activated, and gated where the weight is. Threads share out the output channels.
#pragma once

#include "tile.h"

// Bytes of weights fetched before their turn. On Zen 3, 512 slows four rows by a fifth and 4096
// slows one row by a twentieth.
constexpr int64_t kAhead = 2048;

// One row's activations for one block of columns, in the form that the block multiplies.
// A row is quantised alone, so it cannot tell which rows it shares a step with.
template <class Block>
struct Input {
  float values[kBlock];
};
template <>
struct Input<Int8Block> {
  int16_t codes[kBlock];
  float scale;
};
template <>
struct Input<Int4Block> {
  int8_t codes[kBlock];
  float scales[kBlock / kGroup], sums[kBlock / kGroup];
};

// Rounds n floats to codes within +-limit and returns their scale, which is NaN if any of them is.
template <int n, class Code>
INLINE float quantize(const float* x, float limit, Code* codes) {
  F32 peaks = splat(1e-30f);
  for (int i = 0; i < n; i += kLanes) peaks = max_magnitude(peaks, load<F32>(x + i));
  int32_t bits = 0, rounded[n];
  for (int i = 0; i < kLanes; i++) bits = ((I32)peaks)[i] > bits ? ((I32)peaks)[i] : bits;
  float peak = load<float>(&bits);
  for (int i = 0; i < n; i += kLanes) store(rounded + i, nearest_int(load<F32>(x + i) * (limit / peak)));
  for (int i = 0; i < n; i++) codes[i] = Code(rounded[i]);
  return peak / limit;
}

template <class Block>
INLINE void prepare(const float* x, Input<Block>& input) {
  __builtin_memcpy(input.values, x, sizeof input.values);
}

INLINE void prepare(const float* x, Input<Int8Block>& input) {
  input.scale = quantize<kBlock>(x, 32767, input.codes);
}

INLINE void prepare(const float* x, Input<Int4Block>& input) {
  for (int g = 0; g < kBlock / kGroup; g++) {
    input.scales[g] = quantize<kGroup>(x + g * kGroup, 127, input.codes + g * kGroup);
    int sum = 0;
    for (int i = 0; i < kGroup; i++) sum += input.codes[g * kGroup + i];
    input.sums[g] = sum / -16.f;  // what one unit of a stored zero point adds
  }
}

template <int Rows, class Block>
INLINE void multiply(const Block& block, const Input<Block>* x, Tile* sums, int64_t ahead) {
  constexpr int64_t stride = std::extent_v<decltype(block.values), 1>;
  accumulate<Rows>(reinterpret_cast<const float*>(x), kBlock, &block.values[0][0], stride, kBlock,
                   reinterpret_cast<float*>(sums), kTile, ahead);
}

template <int Rows>
INLINE void multiply(const Int8Block& block, const Input<Int8Block>* x, Tile* sums, int64_t ahead) {
  I32 dots[Rows][kVectors] = {};
  _Pragma("GCC unroll 4") for (int k = 0; k < kBlock / 2; k++) {
    if (k % 2 == 0) prefetch(block.codes[k], ahead);
    I16 codes[kVectors];
    EACH_VECTOR(v) codes[v] = from_int8(block.codes[k][v * kLanes]);
    UNROLL for (int r = 0; r < Rows; r++) {
      I16 pair = (I16)splat(load<int32_t>(x[r].codes + 2 * k));
      EACH_VECTOR(v) dots[r][v] = add_word_pairs(dots[r][v], codes[v], pair);
    }
  }
  prefetch(block.scales, ahead);
  Tile scales = load_tile(block.scales);
  UNROLL for (int r = 0; r < Rows; r++) EACH_VECTOR(v) sums[r].vector[v] =
      mul_add(to_float(dots[r][v]), scales.vector[v] * x[r].scale, sums[r].vector[v]);
}

template <int Rows>
INLINE void multiply(const Int4Block& block, const Input<Int4Block>* x, Tile* sums, int64_t ahead) {
  for (int g = 0; g < kBlock / kGroup; g++) {
    const Int4Block::Group& group = block.groups[g];
    I16 dots[Rows][kVectors] = {};  // each lane adds 16 products of at most 15 * 127, which fits
    UNROLL for (int k = 0; k < kGroup / 4; k++) {
      if (k % 2 == 0) prefetch(group.codes[k / 2], ahead);
      U16 codes[kVectors];
      EACH_VECTOR(v) codes[v] = load<U16>(group.codes[k / 2][v * kLanes]) >> (k % 2 * 4) & 0x0f0f;
      UNROLL for (int r = 0; r < Rows; r++) {
        I16 four = (I16)splat(load<int32_t>(x[r].codes + g * kGroup + 4 * k));
        EACH_VECTOR(v) dots[r][v] = add_byte_pairs(dots[r][v], codes[v], four);
      }
    }
    prefetch(group.scales, ahead);
    Tile scales = load_tile(group.scales);
    EACH_VECTOR(v) {
      F32 zeros = to_float(from_uint8(block.zeros[g] + v * kLanes));
      UNROLL for (int r = 0; r < Rows; r++) {
        F32 dot = to_float(add_word_pairs(I32{}, dots[r][v], I16{} + 1));
        dot = mul_add(zeros, splat(x[r].sums[g]), dot);
        sums[r].vector[v] = mul_add(dot, scales.vector[v] * x[r].scales[g], sums[r].vector[v]);
      }
    }
  }
}

template <int Rows>
INLINE void multiply(const Table4Block& block, const float* table, const Input<Table4Block>* x, Tile* sums,
                     int64_t ahead) {
  F32 dots[Rows][kVectors] = {};
  for (int word = 0; word < kBlock / 8; word++) {
    prefetch(block.codes[word], ahead);
    EACH_VECTOR(v) {
      U32 codes = load<U32>(block.codes[word] + v * kLanes);
      UNROLL for (int k = 0; k < 8; k++) {
        F32 weights = look_up(table, codes >> block.shift(k));
        UNROLL for (int r = 0; r < Rows; r++) dots[r][v] =
            mul_add(splat(x[r].values[8 * word + k]), weights, dots[r][v]);
      }
    }
  }
  prefetch(block.scales, ahead);
  Tile scales = load_tile(block.scales);
  UNROLL for (int r = 0; r < Rows; r++) EACH_VECTOR(v) sums[r].vector[v] =
      mul_add(dots[r][v], scales.vector[v], sums[r].vector[v]);
}

// All rows meet a block while it is in the nearest cache, so the weights are read once.
template <class Block>
void multiply_tile(const Block* blocks, const float* table, int64_t count, const Input<Block>* x,
                   int64_t rows, Tile* sums) {
  for (int64_t b = 0; b < count; b++, x += rows)
    for_row_runs(rows, [&](int64_t first, auto length) __attribute__((always_inline)) {
      if constexpr (std::is_same_v<Block, Table4Block>)
        multiply<length>(blocks[b], table, x + first, sums + first, kAhead);
      else
        multiply<length>(blocks[b], x + first, sums + first, kAhead);
    });
}

INLINE F32 activate(Activation activation, F32 y) {
  switch (activation) {
    case Activation::silu: return y / (1 + exp(-y));
    case Activation::gelu: return y / (1 + exp(-y * (1.59576912f + 0.0713548163f * y * y)));  // the tanh form
    case Activation::relu: return max(y, F32{});
    default: return y;
  }
}

template <class Block>
void linear_with(Pool& pool, const Linear& op) {
  const Weight& weight = op.weight;
  int64_t rows = *op.count, blocks = ceil_div(weight.columns, kBlock);
  if (rows == 0) return;

  auto* inputs = pool.shared<Input<Block>>(blocks * rows);  // [blocks][rows]
  pool.run(blocks, ceil_div(128, rows), [&](int64_t b, int) {
    int64_t left = weight.columns - b * kBlock;
    for (int64_t r = 0; r < rows; r++) {
      float x[kBlock];
      for (int i = 0; i < kBlock; i += kLanes) store(x + i, load_some(op.x[r] + b * kBlock + i, left - i));
      prepare(x, inputs[b * rows + r]);
    }
  });

  auto scratch = pool.per_thread<Tile>(weight.parts * rows);
  pool.run(ceil_div(weight.channels, kTile), 1, [&](int64_t tile, int thread) {
    Tile* sums = scratch[thread];
    for (int part = 0; part < weight.parts; part++) {
      int64_t index = tile * weight.parts + part;
      Tile start = weight.bias ? load_tile(weight.bias + index * kTile) : Tile{};
      for (int64_t r = 0; r < rows; r++) sums[part * rows + r] = start;
      multiply_tile(static_cast<const Block*>(weight.blocks) + index * blocks, weight.table, blocks, inputs,
                    rows, sums + part * rows);
    }
    for (int64_t r = 0; r < rows; r++)
      for (int v = 0; v < kVectors; v++) {
        F32 y = activate(op.activation, sums[r].vector[v]);
        if (weight.parts == 2) y *= sums[rows + r].vector[v];
        int64_t channel = tile * kTile + v * kLanes;
        store_some(op.out[r] + channel, weight.channels - channel, y);
      }
  });
}

inline void linear(Pool& pool, const Linear& op) {
  auto body = [&](auto* block) { linear_with<std::remove_pointer_t<decltype(block)>>(pool, op); };
  SPECFAST_WITH_BLOCK(op.weight.format, body)
}
