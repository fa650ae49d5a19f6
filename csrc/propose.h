// A drafter's candidates for the token after each row.
#pragma once

#include "distribution.h"

inline void propose(Pool& pool, const Propose& op) {
  int64_t vocabulary = op.sampler.bias.cols, outputs = *op.batch.outputs;
  auto scratch = pool.per_thread<float>(Distribution::scratch_size(std::max(vocabulary, op.logits.cols)));
  pool.run(outputs, 1, [&](int64_t r, int thread) {
    const Row& row = op.batch.rows[r];
    Distribution q(op.logits, op.batch, r, op.sampler, scratch[thread], op.target_ids);
    q.rank(q.uses_rejection() ? kProposal : kDraw, {op.tokens[r], op.scores[r], op.tokens.cols});
    if (q.uses_rejection()) std::copy_n(q.probabilities(), vocabulary, op.sampler.proposal(row));
  });
}
