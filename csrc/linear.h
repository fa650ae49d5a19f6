// out = x * weight^T + bias, activated, and gated where the weight is. Threads share out the output channels.
#pragma once

#include "imported.h"
#include "inputs.h"

// Bytes of weights fetched before their turn. On Zen 3, 512 slows four rows by a fifth and 4096
// slows one row by a twentieth. Into Zen 4's second cache, 2048 slows them by up to a fifth.
constexpr int64_t kAhead = 2048 * kFetchLevel;

// Where a tile is one vector, two go side by side. They share each activation's broadcast, and on Skylake
// two streams of memory arrive a tenth faster than one. That changes no sum. Four side by side gain
// under 5% there.
constexpr int kTiles = kVectors == 1 ? 2 : 1;

// What one call of `multiply` works on: the same block of columns in each of those tiles.
template <class Block>
struct Strip {
  const Block* first;
  int64_t stride;  // in blocks
  const float* table;
  Tile* sums;  // [tiles][rows]
  int64_t rows;
  int64_t ahead = 0;  // bytes to prefetch from, set for each block

  const Block& operator[](int tile) const { return first[tile * stride]; }
  // Vectors are numbered on through the tiles.
  F32& sum(int row, int v) const { return sums[v / kVectors * rows + row].vector[v % kVectors]; }
};

template <int Rows, class Block>
INLINE void multiply(Strip<Block> w, const Input<Block>* x) {
  using T = std::remove_all_extents_t<decltype(Block::values)>;
  constexpr int64_t size = sizeof(Block) / sizeof(T);
  accumulate<Rows, kTiles>({x->values, kBlock},
                           Strided<const T>{w[0].values[0], size / kBlock, w.stride * size}, kBlock,
                           {reinterpret_cast<float*>(w.sums), kTile, w.rows * kTile}, w.ahead);
}

template <int Rows>
INLINE void multiply(Strip<Bfloat16Block> w, const Input<Bfloat16Block>* x) {
  constexpr int n = kTiles * kVectors;
  F32 held[Rows][n];
  EACH(r, Rows) EACH(v, n) held[r][v] = w.sum(r, v);
  for (int k = 0; k < kBlock / 2; k++) {
    EACH(t, kTiles) prefetch(w[t].pairs[k], w.ahead);
    EACH(odd, 2) {
      F32 weights[n];
      EACH(v, n) weights[v] = half_of(load<U32>(w[v / kVectors].pairs[k] + v % kVectors * kLanes), odd);
      EACH(r, Rows) EACH(v, n) held[r][v] = mul_add_from(x[r].values + 2 * k + odd, weights[v], held[r][v]);
    }
  }
  EACH(r, Rows) EACH(v, n) w.sum(r, v) = held[r][v];
}

template <int Rows>
INLINE void multiply(Strip<Int8Block> w, const Input<Int8Block>* x) {
  constexpr int n = kTiles * kVectors;
  I32 dots[Rows][n];
  EACH(r, Rows) EACH(v, n) dots[r][v] = splat(x[r].start);
  _Pragma("GCC unroll kInt8Unroll") for (int k = 0; k < kBlock / 4; k++) {
    EACH(t, kTiles) prefetch(w[t].codes[k], w.ahead);
    U32 codes[n];
    EACH(v, n) codes[v] = load<U32>(w[v / kVectors].codes[k][v % kVectors * kLanes]);
    EACH(r, Rows) {
      I32 four = splat(load<int32_t>(x[r].codes + 4 * k));
      EACH(v, n) dots[r][v] = add_bytes(dots[r][v], codes[v], four);
    }
  }
  EACH(t, kTiles) prefetch(w[t].scales, w.ahead);
  EACH(v, n) {
    F32 scales = from_brain(w[v / kVectors].scales, v % kVectors);
    EACH(r, Rows) w.sum(r, v) = mul_add(to_float(dots[r][v]), scales * x[r].scale, w.sum(r, v));
  }
}

template <int Rows>
INLINE void multiply(Strip<Int4Block> w, const Input<Int4Block>* x) {
  constexpr int n = kTiles * kVectors;
  for (int g = 0; g < kBlock / kGroup; g++) {
    I32 dots[Rows][n];
    EACH(k, kGroup / 4) {
      if (k % 2 == 0) EACH(t, kTiles) prefetch(w[t].groups[g].codes[k / 2], w.ahead);
      U32 codes[n];
      EACH(v, n) {
        U32 both = load<U32>(w[v / kVectors].groups[g].codes[k / 2][v % kVectors * kLanes]);
        codes[v] = both >> (k % 2 * 4) & 0x0f0f0f0f;
      }
      EACH(r, Rows) {
        I32 four = splat(load<int32_t>(x[r].codes + g * kGroup + 4 * k));
        EACH(v, n) dots[r][v] = k ? add_nibbles(dots[r][v], codes[v], four) : nibbles(codes[v], four);
      }
    }
    EACH(t, kTiles) prefetch(w[t].groups[g].scales, w.ahead);
    EACH(v, n) {
      F32 scales = from_brain(w[v / kVectors].groups[g].scales, v % kVectors);
      F32 zeros = to_float(from_uint8(w[v / kVectors].zeros[g] + v % kVectors * kLanes));
      EACH(r, Rows) {
        F32 dot = to_float(nibbles_total(dots[r][v]));
        dot = mul_add(zeros, splat(x[r].sums[g]), dot);
        w.sum(r, v) = mul_add(dot, scales * x[r].scales[g], w.sum(r, v));
      }
    }
  }
}

template <int Rows>
INLINE void multiply(Strip<Table4Block> w, const Input<Table4Block>* x) {
  constexpr int n = kTiles * kVectors;
  F32 dots[Rows][n] = {};
  for (int word = 0; word < kBlock / 8; word++) {
    EACH(t, kTiles) prefetch(w[t].codes[word], w.ahead);
    U32 codes[n];
    EACH(v, n) codes[v] = load<U32>(w[v / kVectors].codes[word] + v % kVectors * kLanes);
    EACH(k, 8) EACH(v, n) {
      F32 weights = look_up(w.table, codes[v] >> Table4Block::shift(k));
      EACH(r, Rows) dots[r][v] = mul_add(splat(x[r].values[8 * word + k]), weights, dots[r][v]);
    }
  }
  EACH(t, kTiles) prefetch(w[t].scales, w.ahead);
  EACH(v, n) {
    F32 scales = load<F32>(w[v / kVectors].scales + v % kVectors * kLanes);
    EACH(r, Rows) w.sum(r, v) = mul_add(dots[r][v], scales, w.sum(r, v));
  }
}

template <int Rows, int Bits>
INLINE void multiply(Strip<Codes<Bits>> w, const Codes<Bits>* const* blocks, const Grids* grids,
                     const Input<Codes<Bits>>* x) {
  constexpr int n = kTiles * kVectors;
  constexpr bool make_signed = Bits == 8 && kByteOffset == 0;
  for (int g = 0; g < kBlock / kGroup; g++) {
    I32 dots[Rows][n] = {};
    EACH(k, kGroup / 4) {
      if (Bits == 8 || k % 2 == 0)
        EACH(t, kTiles) prefetch(blocks[t]->words[(g * kGroup / 4 + k) * Bits / 8], w.ahead);
      U32 codes[n];
      EACH(v, n)
      codes[v] = four_codes(*blocks[v / kVectors], g * kGroup / 4 + k, v % kVectors) ^
                 (make_signed ? 0x80808080 : 0);
      EACH(r, Rows) {
        I32 four = splat(load<int32_t>(x[r].codes + g * kGroup + 4 * k));
        EACH(v, n)
        dots[r][v] = Bits == 8 ? add_bytes(dots[r][v], codes[v], four)
                     : k       ? add_nibbles(dots[r][v], codes[v], four)
                               : nibbles(codes[v], four);
      }
    }
    EACH(v, n) {
      F32 scales = grids[v / kVectors].scales[g].vector[v % kVectors];
      F32 offsets = grids[v / kVectors].offsets[g].vector[v % kVectors];
      if (make_signed) offsets -= 128 * scales;
      EACH(r, Rows) {
        F32 dot = to_float(Bits == 8 ? dots[r][v] : nibbles_total(dots[r][v]));
        w.sum(r, v) =
            mul_add(dot, scales * x[r].scales[g], mul_add(offsets, splat(x[r].sums[g]), w.sum(r, v)));
      }
    }
  }
}

// Near its end, each tile fetches the start of the one that will take its place.
INLINE int64_t fetch_ahead(int64_t b, int64_t blocks, int64_t size) {
  return kAhead + (b * size + size / 2 + kAhead > blocks * size ? (kTiles - 1) * blocks * size : 0);
}

// All rows meet a block while it is in the nearest cache, so the weights are read once.
template <class Block>
__attribute__((noinline)) void multiply_tiles(Strip<Block> w, int64_t blocks, const Input<Block>* x) {
  for (int64_t b = 0; b < blocks; b++, x += w.rows) {
    int64_t ahead = fetch_ahead(b, blocks, sizeof(Block));
    for_row_runs(
        w.rows, [&](int64_t first, auto length) __attribute__((always_inline)) {
          multiply<length>(Strip<Block>{w.first + b, w.stride, w.table, w.sums + first, w.rows, ahead},
                           x + first);
        });
  }
}

// Grouped weights multiply activations of 8 bits, or are widened a block at a time for those in float32.
template <int Bits, class Like>
void multiply_grouped(const Weight& weight, Strip<Codes<Bits>> w, int64_t blocks, const Input<Like>* x) {
  const Grouping format = weight.grouping;
  const int64_t size = format.bytes();
  for (int64_t b = 0; b < blocks; b++, x += w.rows) {
    const Codes<Bits>* own[kTiles];
    EACH(t, kTiles)
    own[t] = reinterpret_cast<const Codes<Bits>*>(reinterpret_cast<const char*>(w.first) +
                                                  (t * w.stride + b) * size);
    if constexpr (std::is_same_v<Like, Float32Block>) {
      alignas(64) Float32Block wide[kTiles];
      EACH(t, kTiles) widen(format, *own[t], wide[t]);
      multiply_tiles<Float32Block>({wide, 1, nullptr, w.sums, w.rows}, 1, x);
    } else {
      int64_t ahead = fetch_ahead(b, blocks, size);
      Grids grids[kTiles];
      EACH(t, kTiles) {
        for (int64_t at = sizeof(Codes<Bits>); at < size; at += 64) prefetch(own[t], at + ahead);
        grids[t] = read_grids(format, own[t]);
      }
      for_row_runs(
          w.rows, [&](int64_t first, auto length) __attribute__((always_inline)) {
            multiply<length>(Strip<Codes<Bits>>{nullptr, 0, nullptr, w.sums + first, w.rows, ahead}, own,
                             grids, x + first);
          });
    }
  }
}

// FP8 is widened to float16 a block at a time. The block's sums go into `spare`, and are then scaled.
inline void multiply_float8(Strip<Float8Block> w, int64_t blocks, const Input<Float16Block>* x, Tile* spare) {
  for (int64_t b = 0; b < blocks; b++, x += w.rows, w.first++) {
    alignas(64) Float16Block wide[kTiles];
    int64_t ahead = fetch_ahead(b, blocks, sizeof(Float8Block));
    EACH(t, kTiles) widen(w[t], wide[t], ahead), prefetch(w[t].scales, ahead);
    std::fill_n(spare, kTiles * w.rows, Tile{});
    multiply_tiles<Float16Block>({wide, 1, nullptr, spare, w.rows}, 1, x);
    EACH(v, kTiles * kVectors) {
      F32 scales = load<F32>(w[v / kVectors].scales + v % kVectors * kLanes) * kFloat8Scale;
      for (int64_t r = 0; r < w.rows; r++)
        w.sum(r, v) = mul_add(spare[v / kVectors * w.rows + r].vector[v % kVectors], scales, w.sum(r, v));
    }
  }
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
constexpr bool kGrouped = std::is_same_v<Block, Codes<4>> || std::is_same_v<Block, Codes<8>>;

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
    for (int64_t t = 0; t < 2; t++)
      std::fill_n(sums + t * rows, rows,
                  weight.bias && t < tiles ? load_tile(weight.bias + (first + t) * kTile) : Tile{});
    int64_t stride = tiles == 2 ? blocks : 0;  // a lone last tile goes beside itself
    for (int64_t t = 0; t < tiles; t += kTiles) {
      Strip<Block> w = {weight.block<const Block>((first + t) * blocks), stride, weight.table,
                        sums + t * rows, rows};
      if constexpr (std::is_same_v<Block, Float8Block>)
        multiply_float8(w, blocks, own, sums + 2 * rows);
      else if constexpr (kGrouped<Block>)
        multiply_grouped(weight, w, blocks, own);
      else
        multiply_tiles(w, blocks, own);
    }
    for (int64_t t = 0; t < tiles; t += weight.parts)
      for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < kVectors; v++) {
          F32 y = activate(op.activation, sums[t * rows + r].vector[v]);
          if (weight.parts == 2) y *= sums[rows + r].vector[v];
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
    if constexpr (kGrouped<Block>)
      if (!op.may_round) return linear_with<Block, Float32Block>(pool, op);
    linear_with<Block, std::conditional_t<std::is_same_v<Block, Float8Block>, Float16Block, Block>>(pool, op);
  };
  SPECFAST_WITH_BLOCK(op.weight, body)
}
