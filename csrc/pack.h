// Turns rows of a checkpoint's matrix into blocks, quantising where the format asks for it.
// specfast/backends/quantize.py gives the same numbers in PyTorch, but for the rotation of int8.
#pragma once

#include "hadamard.h"
#include "imported.h"

// The nearest bfloat16 that is no smaller, for a scale.
INLINE F32 brain_ceiling(F32 x) { return select(x != x, x, (F32)(((U32)x + 0xffff) & 0xffff0000)); }

template <class Block>
void encode(const Tile* columns, const float*, Block& block) {
  for (int k = 0; k < kBlock; k++) store_tile(block.values[k], columns[k]);
}

inline void encode(const Tile* columns, const float*,
                   Bfloat16Block& block) {  // drops the low bits: round first
  for (int k = 0; k < kBlock; k += 2)
    EACH_VECTOR(v)
      store(block.pairs[k / 2] + v * kLanes,
            (U32)columns[k].vector[v] >> 16 | ((U32)columns[k + 1].vector[v] & 0xffff0000));
}

inline void encode(const Tile* columns, const float*, Int8Block& block) {
  Tile scales;
  for (int v = 0; v < kVectors; v++) {
    F32 w[kBlock], peak = splat(1e-30f);
    for (int k = 0; k < kBlock; k++) w[k] = columns[k].vector[v];
    rotate_vectors<kBlock>(w);
    for (int k = 0; k < kBlock; k++) peak = max_magnitude(peak, w[k]);
    F32 scale = scales.vector[v] = brain_ceiling(peak / 127), inverse = 1 / scale;
    for (int k = 0; k < kBlock; k += 4) {
      U32 bytes = {};
      EACH(i, 4) bytes |= (((U32)nearest_int(w[k + i] * inverse) + kByteOffset) & 0xff) << 8 * i;
      store(block.codes[k / 4][v * kLanes], bytes);
    }
  }
  store_tile(block.scales, scales);
}

// In int4, weight = scale * (code - zero).
// The closest grid that a block can store, given the value of its middle.
INLINE Grid storable(F32 scale, F32 middle) {
  scale = brain_ceiling(max(scale, splat(1e-30f)));
  return {scale, clamp(nearest((7.5f - middle / scale) * 16), 0, 255) / 16};
}

INLINE F32 code_on(Grid grid, F32 inverse, F32 w) {
  return nearest(clamp(mul_add(w, inverse, grid.zero), 0, 15));
}

// Tries grids that span the weights, or a little less, refits each by weighted least
// squares to the codes that it gives, and keeps the one with the smallest error.
inline Grid search_grid(const F32* w, const float* importance) {
  float shares[kGroup], total = 0;
  int heaviest = 0;
  for (int k = 0; k < kGroup; k++)
    total += importance[k], heaviest = importance[k] > importance[heaviest] ? k : heaviest;
  for (int k = 0; k < kGroup; k++) shares[k] = importance[k] / total;
  F32 low = {}, high = {}, centre = {}, centred[kGroup];
  for (int k = 0; k < kGroup; k++) low = min(low, w[k]), high = max(high, w[k]), centre += w[k] * shares[k];
  for (int k = 0; k < kGroup; k++) centred[k] = w[k] - centre;
  F32 span = max(high - low, splat(1e-30f));
  F32 best_scale = span / 15, best_middle = (low + high) / 2, best_gain = {};
  for (float steps : {15.f, 16.f})
    for (float shift : {-0.3f, 0.f, 0.3f}) {
      F32 inverse = steps / span, mean = {}, squares = {}, covariance = {};
      Grid grid = {span / steps, 7.5f + shift - (low + high) / 2 * inverse};
      F32 origin = code_on(grid, inverse, w[heaviest]);  // counting from here avoids cancellation
      for (int k = 0; k < kGroup; k++) {
        F32 code = code_on(grid, inverse, w[k]) - origin, weighted = code * shares[k];
        mean += weighted;
        squares = mul_add(weighted, code, squares);
        covariance = mul_add(weighted, centred[k], covariance);
      }
      F32 variance = squares - mean * mean, scale = covariance / variance;
      F32 gain = scale * covariance;  // the error that the fit removes
      I32 better = (variance > 1e-6f) & (gain > best_gain);
      best_gain = select(better, gain, best_gain);
      best_scale = select(better, scale, best_scale);
      best_middle = select(better, centre + scale * (7.5f - origin - mean), best_middle);
    }
  return storable(best_scale + centre * 0, best_middle);  // a NaN among the weights reaches the scale
}

inline void encode(const Tile* columns, const float* importance, Int4Block& block) {
  for (int g = 0; g < kBlock / kGroup; g++) {
    Tile scales;
    for (int v = 0; v < kVectors; v++) {
      F32 w[kGroup];
      for (int k = 0; k < kGroup; k++) w[k] = columns[g * kGroup + k].vector[v];
      Grid grid = search_grid(w, importance + g * kGroup);
      F32 inverse = 1 / grid.scale;
      for (int k = 0; k < kGroup; k += 8) {
        U32 bytes = {};
        for (int i = 0; i < 8; i++)
          bytes |= ((U32)nearest_int(code_on(grid, inverse, w[k + i])) & 15) << (i % 4 * 8 + i / 4 * 4);
        store(block.codes[(g * kGroup + k) / 8][v * kLanes], bytes);
      }
      scales.vector[v] = grid.scale;
      I32 zeros = nearest_int(grid.zero * 16);
      for (int i = 0; i < kLanes; i++) block.zeros[g][v * kLanes + i] = uint8_t(zeros[i]);
    }
    store_tile(block.scales[g], scales);
  }
}

// Reads up to kBlock numbers of the source, from element `first` on, and fills up with zeros.
inline void read_source(const Pack& op, int64_t first, int64_t count, float* out) {
  int64_t size = op.source_format == Format::float32 ? 4 : 2;
  const char* from = static_cast<const char*>(op.source) + (count ? first * size : 0);
  char padded[kBlock * 4];
  if (count < kBlock) {
    __builtin_memset(padded, 0, sizeof padded);
    from = static_cast<char*>(__builtin_memcpy(padded, from, count * size));
  }
  if (op.source_format == Format::float32) {
    __builtin_memcpy(out, from, kBlock * 4);
  } else if (op.source_format == Format::float16) {
    for (int k = 0; k < kBlock; k += kLanes)
      store(out + k, from_half(reinterpret_cast<const Half*>(from) + k));
  } else {
    for (int k = 0; k < kBlock; k++) store(out + k, uint32_t(load<uint16_t>(from + 2 * k)) << 16);
  }
}

inline void pack(Pool& pool, const Pack& op) {
  const Weight& weight = op.weight;
  int64_t blocks = ceil_div(weight.columns, kBlock);
  auto body = [&](auto* type) {
    pool.run(ceil_div(op.channels, kTile), 1, [&](int64_t tile, int) {
      auto* out = weight.block<std::remove_pointer_t<decltype(type)>>(
          ((op.first_tile + tile) * weight.parts + op.part) * blocks);
      for (int64_t b = 0; b < blocks; b++) {
        float rows[kTile][kBlock];
        int64_t count = std::min<int64_t>(kBlock, weight.columns - b * kBlock);
        for (int64_t c = 0, channel = tile * kTile; c < kTile; c++, channel++)
          read_source(op, channel * weight.columns + b * kBlock, channel < op.channels ? count : 0, rows[c]);
        Tile columns[kBlock];
        for (int k = 0; k < kBlock; k++)
          for (int v = 0; v < kVectors; v++) {
            F32 column;
            UNROLL for (int i = 0; i < kLanes; i++) column[i] = rows[v * kLanes + i][k];
            columns[k].vector[v] = column;
          }
        float importance[kBlock];
        for (int k = 0; k < kBlock; k += kLanes)
          store(importance + k, load_some(op.importance + b * kBlock + k, count - k, 1));
        encode(columns, importance, out[b]);
      }
    });
  };
  switch (weight.format) {
    case Format::float32: return body((Float32Block*)nullptr);
    case Format::float16: return body((Float16Block*)nullptr);
    case Format::bfloat16: return body((Bfloat16Block*)nullptr);
    case Format::int8: return body((Int8Block*)nullptr);
    default: return body((Int4Block*)nullptr);
  }
}
