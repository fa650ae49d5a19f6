// out = x * weight^T + bias, activated, and gated where the weight is. Threads share out the output channels.
#pragma once

#include "activations.h"
#include "integer.h"

template <int Rows, class Block>
INLINE void multiply(Strip<Block> w, const Input<Block>* x) {
  using T = std::remove_all_extents_t<decltype(Block::values)>;
  constexpr int64_t size = sizeof(Block) / sizeof(T);
  const int64_t ahead[] = {w.ahead, w.ahead};
  Strided<const T> weights = {w[0].values[0], size / kBlock, w.stride / int64_t(sizeof(T))};
  Strided<float> stored = {reinterpret_cast<float*>(w.sums), kTiles * kTile, kTile};
  Sums<Rows> sums;
  sums.read(stored);
  sums.template add<kBlock>(x->values, 1, weights, kBlock, ahead);
  sums.write(stored);
}

template <int Rows>
INLINE void multiply(Strip<Bfloat16Block> w, const Input<Bfloat16Block>* x) {
  F32 held[Rows][kWidth];
  EACH(r, Rows) EACH(v, kWidth) held[r][v] = w.sum(r, v);
  for (int k = 0; k < kBlock / 2; k++) {
    EACH(t, kTiles) prefetch(w[t].pairs[k], w.ahead);
    EACH(odd, 2) {
      F32 weights[kWidth];
      EACH(v, kWidth) weights[v] = half_of(load<U32>(w[v / kVectors].pairs[k] + v % kVectors * kLanes), odd);
      EACH(r, Rows)
      EACH(v, kWidth) held[r][v] = mul_add_from(x[r].values + 2 * k + odd, weights[v], held[r][v]);
    }
  }
  EACH(r, Rows) EACH(v, kWidth) w.sum(r, v) = held[r][v];
}

template <int Rows>
INLINE void multiply(Strip<Table4Block> w, const Input<Table4Block>* x) {
  F32 dots[Rows][kWidth] = {};
  for (int word = 0; word < kBlock / 8; word++) {
    EACH(t, kTiles) prefetch(w[t].codes[word], w.ahead);
    U32 codes[kWidth];
    EACH(v, kWidth) codes[v] = load<U32>(w[v / kVectors].codes[word] + v % kVectors * kLanes);
    EACH(k, 8) EACH(v, kWidth) {
      F32 weights = look_up(w.table, codes[v] >> Table4Block::shift(k));
      EACH(r, Rows) dots[r][v] = mul_add(splat(x[r].values[8 * word + k]), weights, dots[r][v]);
    }
  }
  EACH(t, kTiles) prefetch(w[t].scales, w.ahead);
  EACH(v, kWidth) {
    F32 scales = load<F32>(w[v / kVectors].scales + v % kVectors * kLanes);
    EACH(r, Rows) w.sum(r, v) = mul_add(dots[r][v], scales, w.sum(r, v));
  }
}

// All rows meet a block while it is in the nearest cache, so the weights are read once.
template <class Block>
__attribute__((noinline)) void multiply_tiles(Strip<Block> strip, int64_t blocks, const Input<Block>* x) {
  for (int64_t b = 0; b < blocks; b++, x += strip.rows) {
    Strip<Block> w = strip.block(b, blocks);
    for_row_runs(w.rows, [&](int64_t first, auto length) __attribute__((always_inline)) {
      multiply<length>(w.from_row(first), x + first);
    });
  }
}

// For activations in float32, grouped weights and FP4 are widened a block at a time.
template <class Block, class Widen>
INLINE void multiply_widened(Strip<Block> strip, int64_t blocks, int64_t block_bytes,
                             const Input<Float32Block>* x, const Widen& widen_block) {
  for (int64_t b = 0; b < blocks; b++, x += strip.rows) {
    Strip<Block> w = strip.block(b, blocks, block_bytes);
    alignas(64) Float32Block wide[kTiles];
    EACH(t, kTiles) widen_block(w[t], wide[t]);
    multiply_tiles<Float32Block>({wide, sizeof *wide, nullptr, w.sums, w.rows}, 1, x);
  }
}

template <int Bits>
void multiply_grouped(const Grouping format, Strip<Codes<Bits>> strip, int64_t blocks,
                      const Input<Float32Block>* x) {
  multiply_widened(strip, blocks, format.bytes(), x,
                   [&](auto& block, auto& wide) { widen(format, block, wide); });
}

template <int Group>
void multiply_tiles(Strip<Float4Block<Group>> strip, int64_t blocks, const Input<Float32Block>* x) {
  multiply_widened(strip, blocks, sizeof(Float4Block<Group>), x,
                   [](auto& block, auto& wide) { widen(block, wide); });
}

// FP8 is widened to float16 a block at a time. The block's sums go into `spare`, and are then scaled.
inline void multiply_float8(Strip<Float8Block> strip, int64_t blocks, const Input<Float16Block>* x,
                            Tile* spare) {
  for (int64_t b = 0; b < blocks; b++, x += strip.rows) {
    Strip<Float8Block> w = strip.block(b, blocks);
    alignas(64) Float16Block wide[kTiles];
    EACH(t, kTiles) widen(w[t], wide[t], w.ahead), prefetch(w[t].scales, w.ahead);
    std::fill_n(spare, kTiles * w.rows, Tile{});
    Strip<Float16Block> widened = {wide, sizeof *wide, nullptr, spare, w.rows};
    multiply_tiles(widened, 1, x);
    EACH(v, kWidth) {
      F32 scales = load<F32>(w[v / kVectors].scales + v % kVectors * kLanes) * kFloat8Scale;
      for (int64_t r = 0; r < w.rows; r++) w.sum(r, v) = mul_add(widened.sum(r, v), scales, w.sum(r, v));
    }
  }
}

template <class Block>
constexpr bool kGrouped = std::is_same_v<Block, Codes<4>> || std::is_same_v<Block, Codes<8>>;
template <class Block>
constexpr bool kFloat4 =
    std::is_same_v<Block, Float4Block<kMxGroup>> || std::is_same_v<Block, Float4Block<kNvGroup>>;

// The activations take the form that blocks of the type Like multiply.
template <class Block, class Like = Block>
void linear_with(Pool& pool, const Linear& op) {
  const Weight& weight = op.weight;
  const int64_t total = *op.count, blocks = ceil_div(weight.columns, kBlock);
  if (total == 0) return;
  const RowGroup whole = {0, total, 0}, *groups = op.groups ? op.groups : &whole;
  const int64_t channels = op.groups ? op.out.cols : weight.channels;

  auto* inputs = pool.shared<Input<Like>>(blocks * total);  // [groups][blocks][rows]
  pool.run(blocks, ceil_div(128, total), [&](int64_t b, int) {
    int64_t left = weight.columns - b * kBlock;
    for (const RowGroup* group = groups; group < groups + op.group_count; group++)
      for (int64_t r = 0, row = group->first_row; r < group->rows; r++, row++) {
        const float* from = op.x[op.sources ? op.sources[row] : row];
        float x[kBlock];
        if (const int32_t* order = weight.order)
          for (int i = 0; i < kBlock; i++)
            x[i] = i < left && order[b * kBlock + i] >= 0 ? from[order[b * kBlock + i]] : 0;
        else
          for (int i = 0; i < kBlock; i += kLanes) store(x + i, load_some(from + b * kBlock + i, left - i));
        prepare(x, inputs[group->first_row * blocks + b * group->rows + r]);
      }
  });

  // Two stored tiles at a time: a gate and what it multiplies, or neighbours. A group may start within one.
  const int64_t pairs =
      ceil_div((ceil_div(channels, kTile) + (op.groups && channels % kTile)) * weight.parts, 2);
  auto scratch = pool.per_thread<Tile>((std::is_same_v<Block, Float8Block> ? 4 : 2) * total);
  pool.run(op.group_count * pairs, 1, [&](int64_t item, int thread) {
    const RowGroup& group = groups[item / pairs];
    const int64_t rows = group.rows, first = group.first_channel / kTile * weight.parts + item % pairs * 2;
    const int64_t tiles =
        std::min<int64_t>(ceil_div(group.first_channel + channels, kTile) * weight.parts - first, 2);
    const Input<Like>* own = inputs + group.first_row * blocks;
    Tile* sums = scratch[thread];
    auto sum = [&](int64_t t, int64_t r) -> Tile& { return sums[kTiles == 2 ? 2 * r + t : t * rows + r]; };
    auto bias = [&](int64_t t) {
      return weight.bias && t < tiles ? load_tile(weight.bias + (first + t) * kTile) : Tile{};
    };
    constexpr bool factored = std::is_same_v<Block, Float4Block<kNvGroup>>;  // Then the bias comes last.
    for (int64_t t = 0; t < 2; t++) {
      const Tile start = factored ? Tile{} : bias(t);
      for (int64_t r = 0; r < rows; r++) sum(t, r) = start;
    }
    int64_t stride = tiles == 2 ? blocks * weight.block_bytes() : 0;  // a lone last tile goes beside itself
    for (int64_t t = 0; t < tiles; t += kTiles) {
      Strip<Block> w = {weight.block<const Block>((first + t) * blocks), stride, weight.table, &sum(t, 0),
                        rows};
      if constexpr (std::is_same_v<Block, Float8Block>)
        multiply_float8(w, blocks, own, sums + 2 * rows);
      else if constexpr (kGrouped<Block>)
        multiply_grouped(weight.grouping, w, blocks, own);
      else
        multiply_tiles(w, blocks, own);
    }
    for (int64_t t = 0; factored && t < tiles; t++) {
      const Tile factors = load_tile(weight.factors + (first + t) * kTile), added = bias(t);
      for (int64_t r = 0; r < rows; r++)
        EACH_VECTOR(v) sum(t, r).vector[v] = mul_add(sum(t, r).vector[v], factors.vector[v], added.vector[v]);
    }
    for (int64_t t = 0; t < tiles; t += weight.parts)
      for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < kVectors; v++) {
          F32 y = sum(t, r).vector[v];
          y = weight.parts == 2 ? activate_gated(op.activation, y, sum(1, r).vector[v])
                                : activate(op.activation, y);
          float* out = op.out[group.first_row + r];
          int64_t channel = (first + t) / weight.parts * kTile + v * kLanes - group.first_channel;
          if (channel >= 0)
            store_some(out + channel, channels - channel, y);
          else
            for (int64_t i = -channel; i < kLanes && channel + i < channels; i++) out[channel + i] = y[i];
        }
  });
}

inline void linear(Pool& pool, const Linear& op) {
  auto body = [&](auto* block) {
    using Block = std::remove_pointer_t<decltype(block)>;
    if constexpr (kGrouped<Block>) {
      constexpr int bits = std::is_same_v<Block, Codes<4>> ? 4 : 8;
      if (!op.may_round) return linear_with<Block, Float32Block>(pool, op);
      if (op.weight.grouping.scheme == Scheme::symmetric)
        return linear_with<Block, Rounding<bits, false>>(pool, op);
      linear_with<Block, Rounding<bits, true>>(pool, op);
    } else if constexpr (kFloat4<Block>) {
      op.may_round ? linear_with<Block>(pool, op) : linear_with<Block, Float32Block>(pool, op);
    } else {
      linear_with<Block, std::conditional_t<std::is_same_v<Block, Float8Block>, Float16Block, Block>>(pool,
                                                                                                      op);
    }
  };
  SPECFAST_WITH_BLOCK(op.weight, body)
}
