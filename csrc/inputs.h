// One row's activations for one block of columns, in the form that the block multiplies.
// A row is quantised alone, so it cannot tell which rows it shares a batch with.
#pragma once

#include "float4.h"
#include "hadamard.h"

// Activations of 8 bits that share a scale.
template <int Columns>
struct Rounded {
  int8_t codes[Columns];
  float scale;        // NaN if any value is
  int32_t start;      // of a dot product: the bits of kRounder, less what the weights' middle code adds
  float negated_sum;  // of the codes
};

// Stands for grouped weights whose activations are rounded. Without `Offsets` they are symmetric.
template <int Bits, bool Offsets>
struct Rounding {};

template <class Block>
struct Input {
  float values[kBlock];
};
template <>
struct Input<Int8Block> {
  Rounded<kBlock> groups[1];
};
template <>
struct Input<Int4Block> {
  Rounded<kGroup> groups[kBlock / kGroup];
};
template <int Bits, bool Offsets>
struct Input<Rounding<Bits, Offsets>> : Input<Int4Block> {};
template <int Group>
struct Input<Float4Block<Group>> {
  Rounded<Group> groups[kBlock / Group];
};

// The largest of the lanes, none of which is negative. It compares bits, so a NaN wins.
template <int apart = kLanes / 2>
INLINE float widest_lane(F32 x) {
  I32 own = (I32)x, other = (I32)exchange<apart>(x);
  x = (F32)(own > other ? own : other);
  if constexpr (apart > 1) return widest_lane<apart / 2>(x);
  return x[0];
}

// Rounds floats to codes, on a scale where the largest is 127. With `pairs`, so are the sums of neighbours,
// as add_bytes needs. The weights' code `middle` stands for zero.
template <int n>
INLINE void quantize(const float* x, bool pairs, int middle, Rounded<n>& out) {
  F32 peaks = splat(1e-30f);
  for (int i = 0; i < n; i += kLanes) {
    F32 values = load<F32>(x + i);
    peaks = max_magnitude(peaks, values);
    if (pairs) peaks = max_magnitude(peaks, values + exchange<1>(values));
  }
  const float peak = widest_lane(peaks);
  int32_t rounded[n];
  uint32_t total = 0;
  for (int i = 0; i < n; i += kLanes) store(rounded + i, nearest_int(load<F32>(x + i) * (127 / peak)));
  for (int i = 0; i < n; i++) out.codes[i] = int8_t(rounded[i]), total += rounded[i];
  int sum = int16_t(total);
  out.scale = peak / 127;
  out.start = load<int32_t>(&kRounder) - middle * sum;
  out.negated_sum = -sum;
}

// The functions below may overwrite x.
template <class Block>
INLINE void prepare(float* x, Input<Block>& input) {
  __builtin_memcpy(input.values, x, sizeof input.values);
}

INLINE void prepare(float* x, Input<Int8Block>& input) {
  rotate_block(x);
  quantize(x, true, kByteOffset, input.groups[0]);
}

INLINE void prepare(float* x, Input<Int4Block>& input) {
  for (int g = 0; g < kBlock / kGroup; g++) {
    quantize(x + g * kGroup, false, 0, input.groups[g]);
    input.groups[g].negated_sum /= 16;  // A stored zero point counts in sixteenths.
  }
}

template <int Bits, bool Offsets>
INLINE void prepare(float* x, Input<Rounding<Bits, Offsets>>& input) {
  constexpr int middle = Offsets ? 0 : Bits == 4 ? 8 : kByteOffset;
  for (int g = 0; g < kBlock / kGroup; g++)
    quantize(x + g * kGroup, Bits == 8 && kNarrowPairs, middle, input.groups[g]);
}

// With kNarrowPairs, half of a group's products are summed in 16 bits. Levels go up to 24, so NVFP4's eight
// always fit. MXFP4's sixteen fit once the sums of neighbouring activations are bounded.
template <int Group>
INLINE void prepare(float* x, Input<Float4Block<Group>>& input) {
  for (int g = 0; g < kBlock / Group; g++) {
    quantize(x + g * Group, kNarrowPairs && Group == kMxGroup, kFloat4Zero, input.groups[g]);
    input.groups[g].scale *= kFloat4Unit<Group>;
  }
}
