// The matmul of bfloat16 and FP8 weights with AVX-512's dot products, which round the activations.
#pragma once

struct RoundedBlock : Bfloat16Block {};

template <>
struct Input<RoundedBlock> {
  uint32_t pairs[kBlock / 2];
};

INLINE void prepare(float* x, Input<RoundedBlock>& input) {
  for (int i = 0; i < kBlock; i += 2 * kLanes)
    store(input.pairs + i / 2, _mm512_cvtne2ps_pbh(load<F32>(x + i + kLanes), load<F32>(x + i)));
}

template <int Rows>
INLINE void multiply(Strip<RoundedBlock> w, const Input<RoundedBlock>* x) {
  F32 held[Rows][kTiles];
  EACH(r, Rows) EACH(t, kTiles) held[r][t] = w.sum(r, t);
  _Pragma("GCC unroll 2") for (int k = 0; k < kBlock / 2; k++) {
    U32 weights[kTiles];
    EACH(t, kTiles) prefetch(w[t].pairs[k], w.ahead), weights[t] = load<U32>(w[t].pairs[k]);
    EACH(r, Rows) {
      I32 pair = splat(load<int32_t>(x[r].pairs + k));
      EACH(t, kTiles) held[r][t] = _mm512_dpbf16_ps(held[r][t], (__m512bh)weights[t], (__m512bh)pair);
    }
  }
  EACH(r, Rows) EACH(t, kTiles) w.sum(r, t) = held[r][t];
}

// Every FP8 code is a bfloat16 too. A block's pairs are a column and the one half a block further on.
struct RoundedFloat8Block : Float8Block {};

template <>
struct Input<RoundedFloat8Block> {
  uint32_t pairs[kBlock / 2];
};

INLINE void prepare(float* x, Input<RoundedFloat8Block>& input) {
  auto rounded = [](const float* from) {
    return (U32)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(load<F32>(from)));
  };
  for (int i = 0; i < kBlock / 2; i += kLanes)
    store(input.pairs + i, rounded(x + i) | rounded(x + i + kBlock / 2) << 16);
}

INLINE __m512bh from_float8(const uint16_t* pairs) {
  const U16 subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
  U16 codes = (U16)_mm512_cvtepi8_epi16(load<__m256i>(pairs)), normal = (codes << 4 & 0x7f0) + 0x3c00;
  __mmask32 small = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(0x78));
  U16 size = (U16)_mm512_mask_permutexvar_epi16((__m512i)normal, small, (__m512i)codes, (__m512i)subnormals);
  return (__m512bh)(size | (codes & 0x8000));
}

template <int Rows>
INLINE void multiply(Strip<RoundedFloat8Block> w, const Input<RoundedFloat8Block>* x) {
  F32 dots[Rows][kTiles] = {};
  _Pragma("GCC unroll 2") for (int k = 0; k < kBlock / 2; k++) {
    __m512bh weights[kTiles];
    EACH(t, kTiles) prefetch(w[t].pairs[k], w.ahead + 32), weights[t] = from_float8(w[t].pairs[k]);
    EACH(r, Rows) {
      I32 pair = splat(load<int32_t>(x[r].pairs + k));
      EACH(t, kTiles) dots[r][t] = _mm512_dpbf16_ps(dots[r][t], weights[t], (__m512bh)pair);
    }
  }
  EACH(r, Rows) EACH(t, kTiles) w.sum(r, t) = mul_add(dots[r][t], load<F32>(w[t].scales), w.sum(r, t));
}

inline void linear_with_dot_products(Pool& pool, const Linear& op) {
  if (op.may_round && op.weight.format == Format::bfloat16) return linear_with<RoundedBlock>(pool, op);
  if (op.may_round && op.weight.format == Format::float8) return linear_with<RoundedFloat8Block>(pool, op);
  linear(pool, op);
}
