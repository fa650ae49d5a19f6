// A mixture of experts. The rows are sorted by their experts, so each chosen one is read once, for all its
// rows.
#pragma once

#include <numeric>
#include <utility>

#include "ops.h"

namespace specfast {

struct Route {
  int64_t expert;
  float share;
  int64_t place;  // among the sorted rows
};

// Writes a row's top_k routes, in the order of their experts. `ids` has room for all experts.
inline void route(const Experts& op, const float* logits, int64_t* ids, Route* routes) {
  const int64_t n = op.router.cols;
  auto rank = [&](int64_t id) {
    return std::isnan(logits[id]) ? std::numeric_limits<float>::infinity() : logits[id];
  };
  std::iota(ids, ids + n, 0);
  std::partial_sort(ids, ids + op.top_k, ids + n,
                    [&](int64_t a, int64_t b) { return rank(a) != rank(b) ? rank(a) > rank(b) : a < b; });
  float peak = logits[ids[0]], total = 0;
  std::sort(ids, ids + op.top_k);
  for (int64_t i = 0; i < (op.scoring == Scoring::all ? n : op.top_k); i++)
    total += std::exp(logits[op.scoring == Scoring::all ? i : ids[i]] - peak);
  for (int64_t i = 0; i < op.top_k; i++) {
    float logit = logits[ids[i]];
    routes[i] = {ids[i],
                 op.scoring == Scoring::sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - peak) / total,
                 0};
    if (op.gains) routes[i].share *= op.gains[ids[i]];
  }
}

inline void run_experts(const Kernels& kernels, Pool& pool, const Experts& op) {
  const int64_t rows = *op.count, count = op.router.cols, total = rows * op.top_k, width = op.down.columns,
                hidden = op.out.cols;
  if (rows == 0) return;
  std::vector<Route> routes(total);
  auto ids = pool.per_thread<int64_t>(count);
  pool.run(rows, 8,
           [&](int64_t r, int thread) { route(op, op.router[r], ids[thread], &routes[r * op.top_k]); });

  std::vector<int64_t> next(count), sources(total);
  std::vector<RowGroup> groups;
  for (const Route& each : routes) next[each.expert]++;
  for (int64_t expert = 0, first = 0; expert < count; expert++) {
    if (next[expert]) groups.push_back({first, next[expert], expert * width});
    first += std::exchange(next[expert], first);
  }
  for (int64_t i = 0; i < total; i++) sources[routes[i].place = next[routes[i].expert]++] = i / op.top_k;

  static thread_local Scratch room;
  float *inner = room.get<float>(total * (width + hidden)), *results = inner + total * width;
  const int64_t used = groups.size();
  kernels.linear(pool, {op.x,
                        op.up,
                        {inner, total, width},
                        &total,
                        op.activation,
                        op.may_round,
                        groups.data(),
                        used,
                        sources.data()});
  for (RowGroup& group : groups) group.first_channel = group.first_channel / width * hidden;
  kernels.linear(pool, {{inner, total, width},
                        op.down,
                        {results, total, hidden},
                        &total,
                        Activation::none,
                        op.may_round,
                        groups.data(),
                        used});
  pool.run(rows, 2, [&](int64_t r, int) {
    float* __restrict out = op.out[r];
    std::fill_n(out, hidden, 0.f);
    for (const Route* each = &routes[r * op.top_k]; each < &routes[r * op.top_k] + op.top_k; each++) {
      const float* __restrict result = results + each->place * hidden, share = each->share;
      for (int64_t i = 0; i < hidden; i++) out[i] += share * result[i];
    }
  });
}

}  // namespace specfast
