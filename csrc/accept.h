// Samples the target and walks down each sequence's tree. Rows off the path cost nothing.
#pragma once

#include "distribution.h"

// The output row of the first child of row `parent` that holds `token` (or any token, for -1).
inline int64_t find_child(const ForwardBatch& batch, int64_t parent, int64_t token) {
  const Row& above = batch.rows[parent];
  for (int64_t r = parent + 1; r < *batch.outputs && batch.rows[r].node != 0; r++) {
    const Row& row = batch.rows[r];
    bool is_child = row.ancestors == (above.ancestors | uint64_t(1) << row.node);
    if (is_child && (token < 0 || batch.drafts[row.req_index][row.node] == token)) return r;
  }
  return -1;
}

// Chooses the token after row r, and returns the child row that holds it, or -1.
inline int64_t choose(const Accept& op, int64_t r, float* scratch) {
  const ForwardBatch& batch = op.batch;
  const Row& row = batch.rows[r];
  Distribution p(op.logits, batch, r, op.sampler, scratch, nullptr, op.mask(r));
  if (!p.valid()) {
    batch.chosen[r] = kInvalid;
    return -1;
  }
  int64_t child = p.uses_rejection() ? find_child(batch, r, -1) : -1;
  if (child < 0) return find_child(batch, r, batch.chosen[r] = p.draw(kDraw));

  int64_t token = batch.drafts[row.req_index][batch.rows[child].node];
  const float *q = op.sampler.proposal(row), *target = p.probabilities();
  if (token >= 0 && token < op.logits.cols && p.noise(kTest).uniform(I32{})[0] * q[token] < target[token]) {
    batch.chosen[r] = token;
    return child;
  }
  p.subtract(q, op.logits.cols);
  batch.chosen[r] = p.draw(kRedraw);
  return -1;
}

inline void accept(Pool& pool, const Accept& op) {
  int64_t outputs = *op.batch.outputs, trees = 0;
  int64_t* roots = pool.shared<int64_t>(outputs);
  for (int64_t r = 0; r < outputs; r++) {
    op.batch.chosen[r] = kOffPath;
    if (op.batch.rows[r].node == 0) roots[trees++] = r;
  }
  auto scratch = pool.per_thread<float>(Distribution::scratch_size(op.logits.cols));
  pool.run(trees, 1, [&](int64_t tree, int thread) {
    for (int64_t r = roots[tree]; r >= 0;) r = choose(op, r, scratch[thread]);
  });
  for (int64_t r = 0; r < outputs; r++)
    if (op.batch.chosen[r] >= 0) op.sampler.seen[op.batch.rows[r].req_index][op.batch.chosen[r]] += 2;
}
