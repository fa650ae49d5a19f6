// The ops that only trained drafters need.
#pragma once

#include "distribution.h"

inline void move_hidden(Pool& pool, const MoveHidden& op) {
  pool.run(*op.batch.count, 4, [&](int64_t r, int) {
    if (op.index(r) < 0) return;
    float *own = op.x[r], *cached = op.cache.entry(op.batch.rows[r], op.index(r));
    if (op.mode == MoveHidden::load) std::swap(own, cached);
    std::copy_n(own, op.x.cols, cached);
  });
}

inline void as_roots(Pool&, const AsRoots& op) {
  *op.count = *op.batch.count;
  *op.outputs = *op.batch.outputs;
  for (int64_t r = 0; r < *op.count; r++) {
    Row& root = op.rows[r] = op.batch.rows[r];
    root.position = root.base;
    root.node = 0;
    root.ancestors = 1;
  }
}

inline void convolve(Pool& pool, const Convolve& op) {
  int64_t taps = op.fixed.rows / 2, groups = op.dynamic.cols / op.fixed.rows, size = op.x.cols / groups;
  pool.run(*op.count, 2, [&](int64_t r, int) {
    float* out = op.out[r];
    std::fill_n(out, op.x.cols, 0.f);
    int64_t tap = op.side * taps, end = tap + taps;
    for (int64_t source = r; source >= 0 && tap < end; source = op.previous[source], tap++) {
      const float *x = op.x[source], *fixed = op.fixed[tap], *dynamic = op.dynamic[r] + tap * groups;
      for (int64_t group = 0; group < groups; group++)
        for (int64_t c = group * size; c < (group + 1) * size; c++)
          out[c] += (fixed[c] + dynamic[group]) * x[c];
    }
  });
}

inline void gather_logits(Pool& pool, const GatherLogits& op) {
  pool.run(*op.depths.batch.outputs, 1, [&](int64_t r, int) {
    const float *logits = op.logits[op.depths.source(r)], *bias = op.bias.data ? op.bias[r] : nullptr;
    for (int64_t token = 0; token < op.out.cols; token++) {
      int64_t column = op.columns ? op.columns[token] : token;
      op.out[r][token] = column < 0 ? -kInfinity : logits[column] + (bias ? bias[column] : 0);
    }
  });
}

inline void rescore(Pool& pool, const Rescore& op) {
  pool.run(*op.depths.batch.outputs, 1, [&](int64_t r, int) {
    int64_t source = op.depths.source(r), size = op.out.cols, tokens[kMostRescored];
    float scores[kMostRescored];
    Ranking best = {tokens, scores, op.top_k};
    best.clear();
    for (int64_t i = 0; i < size; i += kLanes)
      best.offer(i, load_some(op.logits[source] + i, size - i, -kInfinity));
    std::fill_n(op.out[r], size, -kInfinity);
    for (int64_t k = 0; k < op.top_k && scores[k] > -kInfinity; k++) {
      float sum = 0;
      for (int64_t i = 0; i < op.gates.cols; i++)
        sum += op.predecessor[r][i] * op.gates[source][i] * op.successors[tokens[k]][i];
      op.out[r][tokens[k]] = scores[k] + sum;
    }
  });
}
