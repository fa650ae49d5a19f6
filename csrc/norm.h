// Adds a sublayer's output to the residual stream, and takes the RMS norm of the sum.
#pragma once

#include "maths.h"

// out = x over its root mean square, times the gain.
INLINE void normalize(const float* x, const float* gain, float eps, float* out, int64_t n) {
  F32 squares = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    F32 some = load_some(x + i, n - i);
    squares = mul_add(some, some, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / n + eps);
  for (int64_t i = 0; i < n; i += kLanes)
    store_some(out + i, n - i, load_some(x + i, n - i) * scale * load_some(gain + i, n - i));
}

inline void add_norm(Pool& pool, const AddNorm& op) {
  int64_t n = op.residual.cols;
  pool.run(*op.count, 2, [&](int64_t r, int) {
    float* residual = op.residual[r];
    if (op.delta)
      for (int64_t i = 0; i < n; i += kLanes)
        store_some(residual + i, n - i,
                   load_some(residual + i, n - i) + load_some(op.delta + r * n + i, n - i));
    normalize(residual, op.gain, op.eps, op.out[r], n);
  });
}
