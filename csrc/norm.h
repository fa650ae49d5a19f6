// Adds a sublayer's output to the residual stream, and takes the RMS norm of the sum.
#pragma once

#include "maths.h"

inline void add_norm(Pool& pool, const AddNorm& op) {
  int64_t n = op.residual.cols;
  pool.run(*op.count, 2, [&](int64_t r, int) {
    float* residual = op.residual[r];
    F32 squares = {};
    for (int64_t i = 0; i < n; i += kLanes) {
      F32 x = load_some(residual + i, n - i);
      if (op.delta) store_some(residual + i, n - i, x += load_some(op.delta + r * n + i, n - i));
      squares = mul_add(x, x, squares);
    }
    float scale = 1 / std::sqrt(sum_lanes(squares) / n + op.eps);
    for (int64_t i = 0; i < n; i += kLanes)
      store_some(op.out[r] + i, n - i,
                 load_some(residual + i, n - i) * scale * load_some(op.gain + i, n - i));
  });
}
