// One row's activations for one block of columns, in the form that the block multiplies.
// A row is quantised alone, so it cannot tell which rows it shares a batch with.
#pragma once

#include "hadamard.h"

template <class Block>
struct Input {
  float values[kBlock];
};
template <>
struct Input<Int8Block> {
  int8_t codes[kBlock];
  float scale;
  int32_t start;  // of the dot product, to make up for kByteOffset
};
template <>
struct Input<Int4Block> {
  int8_t codes[kBlock];
  float scales[kBlock / kGroup], sums[kBlock / kGroup];
};

template <int Bits>
struct Input<Codes<Bits>> {
  int8_t codes[kBlock];
  float scales[kBlock / kGroup], sums[kBlock / kGroup];  // a sum is that of the rounded values, negated
};

struct Quantized {
  float scale;  // NaN if any value is
  int32_t sum;  // of the codes
};

// Rounds n floats to codes, on a scale where the largest of them and of `peaks` is 127.
template <int n>
INLINE Quantized quantize(const float* x, F32 peaks, int8_t* codes) {
  for (int i = 0; i < n; i += kLanes) peaks = max_magnitude(peaks, load<F32>(x + i));
  int32_t bits = 0, rounded[n];
  uint32_t sum = 0;
  for (int i = 0; i < kLanes; i++) bits = ((I32)peaks)[i] > bits ? ((I32)peaks)[i] : bits;
  float peak = load<float>(&bits);
  for (int i = 0; i < n; i += kLanes) store(rounded + i, nearest_int(load<F32>(x + i) * (127 / peak)));
  for (int i = 0; i < n; i++) codes[i] = int8_t(rounded[i]), sum += rounded[i];
  return {peak / 127, int16_t(sum)};
}

// The functions below may overwrite x.
template <class Block>
INLINE void prepare(float* x, Input<Block>& input) {
  __builtin_memcpy(input.values, x, sizeof input.values);
}

INLINE void prepare(float* x, Input<Int8Block>& input) {
  rotate_block(x);
  F32 peaks = splat(1e-30f);  // of the sums of pairs, as add_bytes needs
  for (int i = 0; i < kBlock; i += kLanes)
    peaks = max_magnitude(peaks, load<F32>(x + i) + exchange<1>(load<F32>(x + i)));
  Quantized found = quantize<kBlock>(x, peaks, input.codes);
  input.scale = found.scale, input.start = -kByteOffset * found.sum;
}

INLINE void prepare(float* x, Input<Int4Block>& input) {
  for (int g = 0; g < kBlock / kGroup; g++) {
    Quantized found = quantize<kGroup>(x + g * kGroup, splat(1e-30f), input.codes + g * kGroup);
    input.scales[g] = found.scale;
    input.sums[g] = found.sum / -16.f;  // what one unit of a stored zero point adds
  }
}

template <int Bits>
INLINE void prepare(float* x, Input<Codes<Bits>>& input) {
  for (int g = 0; g < kBlock / kGroup; g++, x += kGroup) {
    F32 peaks = splat(1e-30f);
    for (int i = 0; Bits == 8 && kNarrowPairs && i < kGroup; i += kLanes)
      peaks = max_magnitude(peaks, load<F32>(x + i) + exchange<1>(load<F32>(x + i)));
    Quantized found = quantize<kGroup>(x, peaks, input.codes + g * kGroup);
    input.scales[g] = found.scale, input.sums[g] = -found.sum * found.scale;
  }
}
