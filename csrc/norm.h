// The ops on each row by itself: the sum of the residual stream, norms, and the product of two rows.
#pragma once

#include "maths.h"

INLINE float mean_of(const float* x, int64_t n) {
  F32 sum = {};
  for (int64_t i = 0; i < n; i += kLanes) sum += load_some(x + i, n - i);
  return sum_lanes(sum) / n;
}

// `out` may be x.
INLINE void normalize(const float* x, Norm norm, float* out, int64_t n) {
  float centre = norm.bias ? mean_of(x, n) : 0;
  F32 squares = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    F32 some = load_some(x + i, n - i, centre) - centre;
    squares = mul_add(some, some, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / n + norm.eps);
  for (int64_t i = 0; i < n; i += kLanes) {
    F32 y = (load_some(x + i, n - i) - centre) * scale * load_some(norm.gain + i, n - i);
    store_some(out + i, n - i, norm.bias ? y + load_some(norm.bias + i, n - i) : y);
  }
}

inline void add_norm(Pool& pool, const AddNorm& op) {
  int64_t n = op.residual.cols;
  pool.run(*op.count, 2, [&](int64_t r, int) {
    float* residual = op.residual[r];
    for (int64_t term = r; term < op.deltas.rows; term += op.residual.rows)
      for (int64_t i = 0; i < n; i += kLanes)
        store_some(residual + i, n - i,
                   load_some(residual + i, n - i) + load_some(op.deltas[term] + i, n - i));
    if (op.scale)
      for (int64_t i = 0; i < n; i += kLanes)
        store_some(residual + i, n - i, load_some(residual + i, n - i) * *op.scale);
    if (op.norm.gain)
      normalize(residual, op.norm, op.out[r], n);
    else
      std::memmove(op.out[r], residual, n * sizeof(float));
  });
}

inline void norm_columns(Pool& pool, const NormColumns& op) {
  pool.run(*op.count, 2, [&](int64_t r, int) {
    for (int64_t at = 0; at < op.groups * op.width; at += op.width) {
      float* columns = op.x[r] + op.first + at;
      normalize(columns, {op.norm.gain + at, nullptr, op.norm.eps}, columns, op.width);
    }
  });
}

inline void multiply_columns(Pool& pool, const Multiply& op) {
  pool.run(*op.count, 4, [&](int64_t r, int) {
    float* x = op.x[r];
    const float* other = op.other[r] + op.first;
    for (int64_t i = 0, n = op.x.cols; i < n; i += kLanes)
      store_some(x + i, n - i, load_some(x + i, n - i) * load_some(other + i, n - i));
  });
}
