// The matmul of bfloat16 weights with AVX-512's dot products, for which the activations are rounded too.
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

inline void linear_with_dot_products(Pool& pool, const Linear& op) {
  op.may_round&& op.weight.format == Format::bfloat16 ? linear_with<RoundedBlock>(pool, op)
                                                      : linear(pool, op);
}
