// The model's own log-probabilities: of each row's chosen token, then of the likeliest ones.
#pragma once

#include "distribution.h"

inline void logprobs(Pool& pool, const Logprobs& op) {
  int64_t n = op.logits.cols, size = round_up(n, kLanes);
  auto scratch = pool.per_thread<float>(size);
  pool.run(*op.batch.outputs, 1, [&](int64_t r, int thread) {
    int64_t token = op.batch.chosen[r];
    if (token < 0 || token >= n) return;
    float *x = scratch[thread], *values = op.values[r];
    Ranking best = {op.tokens[r], values + 1, op.tokens.cols};
    best.clear();
    for (int64_t i = 0; i < size; i += kLanes) {
      F32 logits = load_some(op.logits[r] + i, n - i, -kInfinity);
      store(x + i, logits);
      best.offer(i, logits);
    }
    values[0] = x[token];
    float peak = best.scores[0];
    double total = 0;  // summed in stretches, since one float sum would lose the long tail
    for (int64_t i = 0; i < size; i += 256)
      total += exponentiate(x + i, peak, x + i, std::min<int64_t>(256, size - i));
    for (int64_t i = 0; i < op.values.cols; i++) values[i] = values[i] - peak - float(std::log(total));
  });
}
