// Multiplies weights of 8 or 4 bits by activations that are rounded to 8.
//
// A group's dot product is summed in integers, on top of the bits of kRounder. The sum is then already the
// float kRounder + dot, and one multiply-add both takes kRounder off and applies the weights' scale.
#pragma once

#include "imported.h"
#include "inputs.h"
#include "strip.h"

#define INLINE_LAMBDA __attribute__((always_inline))

// Hides where a pointer comes from. GCC would else hold what it points to, or an address for each row, in the
// registers that the sums need.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Returns (dot - kRounder) * scale. That is exact if the scale's last two bits are zero.
template <class V>
INLINE F32 scaled_dot(V dot, F32 scale) {
  return mul_add((F32)dot, scale, scale * -kRounder);
}

// A vector of channels in one group of columns: weight = scale * code - offset.
struct Scales {
  F32 scale, offset;
};

// Adds one group's products to the sums of `Rows` rows, given the first row's activations and sums.
// For vector v of the strip, codes(k, v) has the columns from 4 * k on, and scales(v) its Scales.
template <int Rows, int Bits, bool Offsets, int Columns, class ReadCodes, class ReadScales>
INLINE void multiply_group(const ReadCodes& codes, const ReadScales& scales, const Rounded<Columns>* x,
                           Tile* sums) {
  constexpr bool in_halves = Bits == 4 && kNarrowPairs;
  constexpr int next_row = kBlock / Columns;
  I32 dots[Rows][kWidth];
  if constexpr (!in_halves) EACH(r, Rows) EACH(v, kWidth) dots[r][v] = splat(x[r * next_row].start);
  auto step = [&](int k) INLINE_LAMBDA {
    decltype(codes(k, 0)) weights[kWidth];  // A dependent type, since not all sets declare `nibbles`.
    EACH(v, kWidth) weights[v] = codes(k, v);
    EACH(r, Rows) {
      I32 four = splat(load<int32_t>(x[r * next_row].codes + 4 * k));
      EACH(v, kWidth) {
        if constexpr (in_halves)
          dots[r][v] = k ? add_nibbles(dots[r][v], weights[v], four) : nibbles(weights[v], four);
        else
          dots[r][v] = add_bytes(dots[r][v], weights[v], four);
      }
    }
  };
  if constexpr (Bits == 8 && (kNarrowPairs || Columns == kBlock)) {
    _Pragma("GCC unroll kInt8Unroll") for (int k = 0; k < Columns / 4; k++) step(k);
  } else {
    EACH(k, Columns / 4) step(k);
  }
  auto finish = [&](int r, int v, const Scales& channels) INLINE_LAMBDA {
    const Rounded<Columns>& row = x[r * next_row];
    if constexpr (in_halves) dots[r][v] = nibbles_total(dots[r][v]) + row.start;
    F32 dot = scaled_dot(dots[r][v], channels.scale);
    if constexpr (Offsets) dot = mul_add(channels.offset, splat(row.negated_sum), dot);
    F32& sum = sums[r * kTiles + v / kVectors].vector[v % kVectors];
    sum = mul_add(dot, splat(row.scale), sum);
  };
  // Each order is the one that spills least.
  if constexpr (kTiles == 2) {
    const Scales left = scales(0), right = scales(1);
    EACH(r, Rows) finish(r, 0, left), finish(r, 1, right);
  } else {
    EACH(v, kWidth) {
      const Scales channels = scales(v);
      EACH(r, Rows) finish(r, v, channels);
    }
  }
}

// The same for any number of rows. The scales are read, and nibbles split into bytes, once for all of them.
// AVX-512 holds them in registers, beside as many rows as then fit. The other sets read them from the stack.
template <int Bits, bool Offsets, int Columns, class ReadCodes, class ReadScales>
INLINE void multiply_many(const ReadCodes& codes, const ReadScales& scales, int64_t rows,
                          const Rounded<Columns>* x, Tile* sums) {
  constexpr bool in_registers = kLanes == 16;
  struct {
    U32 codes[Columns / 4][kWidth];
    F32 scale[kWidth], offset[kWidth];  // GCC would copy a Scales 16 bytes at a time.
  } group;
  if constexpr (Bits == 4) EACH(k, Columns / 4) EACH(v, kWidth) group.codes[k][v] = codes(k, v);
  EACH(v, kWidth) {
    const Scales read = scales(v);
    group.scale[v] = read.scale;
    if (Offsets) group.offset[v] = read.offset;
  }
  constexpr int most = !in_registers || Columns == kBlock ? kTileRows
                       : Bits == 8 || Columns == kNvGroup ? 8
                       : Offsets                          ? 4
                                                          : 5;
  for_row_runs<most>(rows, [&](int64_t first, auto length) INLINE_LAMBDA {
    const auto* kept = in_registers ? &group : opaque(&group);
    multiply_group<length, Bits, Offsets>(
        [&](int k, int v) INLINE_LAMBDA { return Bits == 4 ? kept->codes[k][v] : codes(k, v); },
        [&](int v) INLINE_LAMBDA { return Scales{kept->scale[v], Offsets ? kept->offset[v] : F32{}}; },
        opaque(x + first * (kBlock / Columns)), opaque(sums + first * kTiles));
  });
}

// Each format says where a block has a group's codes, as lines of kTile words, which bytes they are
// multiplied as, and what its scales are.
struct Int8Reader {
  static constexpr int bits = 8, columns = kBlock;
  static constexpr bool offsets = false;
  int64_t bytes() const { return sizeof(Int8Block); }
  int64_t scales_at() const { return offsetof(Int8Block, scales); }
  const void* line(const Int8Block& block, int, int k) const { return block.codes[k]; }
  INLINE U32 decode(U32 codes) const { return codes; }
  INLINE Scales scales(const Int8Block& block, int, int v) const {
    return {from_brain(block.scales, v), F32{}};
  }
};

struct Int4Reader {
  static constexpr int bits = 4, columns = kGroup;
  static constexpr bool offsets = true;
  int64_t bytes() const { return sizeof(Int4Block); }
  int64_t scales_at() const { return offsetof(Int4Block, scales); }
  const void* line(const Int4Block& block, int g, int k) const { return block.codes[g * bits + k]; }
  INLINE U32 decode(U32 codes) const { return codes; }
  INLINE Scales scales(const Int4Block& block, int g, int v) const {
    F32 scale = from_brain(block.scales[g], v);
    return {scale, scale * to_float(from_uint8(block.zeros[g] + v * kLanes))};
  }
};

template <int Bits, bool Offsets>
struct GroupedReader {
  static constexpr int bits = Bits, columns = kGroup;
  static constexpr uint32_t flip = Bits == 8 && kByteOffset == 0 ? 0x80808080 : 0;  // makes the codes signed
  static constexpr bool offsets = Offsets;
  Grouping format;
  int64_t bytes() const { return format.bytes(); }
  int64_t scales_at() const { return sizeof(Codes<Bits>); }
  const void* line(const Codes<Bits>& block, int g, int k) const { return block.words[g * Bits + k]; }
  INLINE U32 decode(U32 codes) const { return codes ^ flip; }
  INLINE Scales scales(const Codes<Bits>& block, int g, int v) const {
    auto [scale, offset] = read_grid<Bits, Offsets>(format, &block, g, v);
    if (flip) offset -= 128 * scale;
    return {(F32)((U32)scale & ~3u), offset};  // Only a float32 scale has those two bits.
  }
};

template <int Group>
struct Float4Reader {
  using Block = Float4Block<Group>;
  static constexpr int bits = 4, columns = Group;
  static constexpr bool offsets = false;
  int64_t bytes() const { return sizeof(Block); }
  int64_t scales_at() const { return offsetof(Block, scales); }
  const void* line(const Block& block, int g, int k) const { return block.words[g * Group / 8 + k]; }
  INLINE U32 decode(U32 codes) const { return float4_levels(codes); }
  INLINE Scales scales(const Block& block, int g, int v) const { return {read_scales(block, g, v), F32{}}; }
};

// `Rows` is the number of rows, or 0 for any number.
template <int Rows, class Reader, class Block, class Input>
__attribute__((noinline)) void multiply_blocks(const Reader format, const Strip<Block> strip, int64_t blocks,
                                               const Input* x) {
  constexpr bool offsets = Reader::offsets;
  const int64_t bytes = format.bytes();
  for (int64_t b = 0; b < blocks; b++, x += strip.rows) {
    const Strip<Block> w = strip.block(b, blocks, bytes);
    for (int64_t at = format.scales_at(); at < bytes; at += 64) EACH(t, kTiles) prefetch(&w[t], at + w.ahead);
    _Pragma("GCC unroll 1") for (int g = 0; g < kBlock / Reader::columns; g++) {
      auto scales = [&](int v) INLINE_LAMBDA { return format.scales(w[v / kVectors], g, v % kVectors); };
      auto codes = [&](int k, int v) INLINE_LAMBDA {
        const void* line = format.line(w[v / kVectors], g, k * Reader::bits / 8);
        if (v % kVectors == 0 && (Reader::bits == 8 || k % 2 == 0)) prefetch(line, w.ahead);
        U32 word = load<U32>(static_cast<const uint32_t*>(line) + v % kVectors * kLanes);
        return format.decode(Reader::bits == 8 ? word : word >> (k % 2 * 4) & 0x0f0f0f0f);
      };
      if constexpr (Rows > 0) {
        multiply_group<Rows, Reader::bits, offsets>(codes, scales, x->groups + g,
                                                    2 * Rows > kTileRows ? opaque(w.sums) : w.sums);
      } else {
        multiply_many<Reader::bits, offsets>(codes, scales, w.rows, x->groups + g, w.sums);
      }
    }
  }
}

template <class Reader, class Block, class Input>
void multiply_integers(Reader format, Strip<Block> strip, int64_t blocks, const Input* x) {
  if constexpr (Reader::bits == 4)
    if (strip.rows <= kTileRows)
      return with_length<kTileRows>(
          0, strip.rows, [&](int64_t, auto rows) { multiply_blocks<rows>(format, strip, blocks, x); });
  multiply_blocks<0>(format, strip, blocks, x);
}

inline void multiply_tiles(Strip<Int8Block> strip, int64_t blocks, const Input<Int8Block>* x) {
  multiply_integers(Int8Reader{}, strip, blocks, x);
}

inline void multiply_tiles(Strip<Int4Block> strip, int64_t blocks, const Input<Int4Block>* x) {
  multiply_integers(Int4Reader{}, strip, blocks, x);
}

template <int Group>
void multiply_tiles(Strip<Float4Block<Group>> strip, int64_t blocks, const Input<Float4Block<Group>>* x) {
  multiply_integers(Float4Reader<Group>{}, strip, blocks, x);
}

template <int Bits, bool Offsets>
void multiply_grouped(Grouping format, Strip<Codes<Bits>> strip, int64_t blocks,
                      const Input<Rounding<Bits, Offsets>>* x) {
  multiply_integers(GroupedReader<Bits, Offsets>{format}, strip, blocks, x);
}
