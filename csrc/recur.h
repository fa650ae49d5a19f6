// The gated delta rule, token by token. A thread takes one value head of one request.
//
// Each leaf of a tree has its path run again from the root's state, in one spare state. So a node gets the
// bits of plain decoding, and none needs a state of its own.
#pragma once

#include "activations.h"
#include "norm.h"
#include "tile.h"

class DeltaHead {
 public:
  static int64_t scratch_size(const Recur& op) { return op.states.cols + 2 * op.key_dim + 2 * op.value_dim; }

  DeltaHead(const Recur& op, int64_t req_index, int64_t head, float* scratch)
      : op_(op),
        req_index_(req_index),
        head_(head),
        slots_(op.slots[req_index]),
        spare_(scratch),
        query_(spare_ + op.states.cols),
        key_(query_ + op.key_dim),
        value_(key_ + op.key_dim),
        read_(value_ + op.value_dim) {}

  void run() {
    const ForwardBatch& batch = op_.batch;
    float* own = state(slots_.own);
    const float* from = op_.commit ? own : state(slots_.source);
    for (int64_t i = 0; i < *batch.count; i++) {
      int64_t r = (i + *batch.outputs) % *batch.count;  // The rows without logits come earlier in the text.
      const Row& row = batch.rows[r];
      if (row.req_index != req_index_ || (op_.commit ? !row.node || batch.chosen[r] == kOffPath : row.node))
        continue;
      if (row.position == 0) from = own, std::fill_n(own, op_.states.cols, 0.f);
      step(r, from, own), from = own;
      if (row.position + 1 == slots_.snapshot_length)
        std::copy_n(own, op_.states.cols, state(slots_.snapshot));
    }
    uint64_t done = 1;
    for (int64_t r = *batch.outputs - 1; r >= 0 && !op_.commit; r--) {
      const Row& row = batch.rows[r];
      if (row.req_index != req_index_ || done >> row.node & 1) continue;
      from = own, done |= row.ancestors;
      for (uint64_t path = row.ancestors & ~uint64_t(1); path; path &= path - 1)
        step(r - row.node + __builtin_ctzll(path), from, spare_), from = spare_;
    }
  }

 private:
  float* state(int64_t slot) const { return op_.states[slot * op_.decay.cols + head_]; }

  // Convolves n channels of row r from `first` on, whose earlier inputs start at `recent`.
  void convolve(int64_t r, int64_t first, int64_t n, float* recent, float* out) const {
    const int64_t taps = op_.taps.rows, width = 2 * op_.key_dim + op_.value_dim,
                  position = op_.batch.rows[r].position;
    std::copy_n(op_.x[r] + first, n, recent + position % taps * width);
    for (int64_t i = 0; i < n; i += kLanes) {
      F32 sum = {};
      for (int64_t tap = 0; tap < taps; tap++)
        sum = mul_add(load_some(recent + (position + 1 + tap) % taps * width + i, n - i),
                      load_some(op_.taps[tap] + first + i, n - i), sum);
      store_some(out + i, n - i, sum * sigmoid(sum));
    }
  }

  void to_length(float* x, float length) const {
    F32 squares = {};
    const int64_t n = op_.key_dim;
    for (int64_t i = 0; i < n; i += kLanes)
      squares = mul_add(load_some(x + i, n - i), load_some(x + i, n - i), squares);
    float scale = length / std::sqrt(sum_lanes(squares) + 1e-6f);
    for (int64_t i = 0; i < n; i += kLanes) store_some(x + i, n - i, load_some(x + i, n - i) * scale);
  }

  // Updates N vectors of the matrix's columns, of which `left` exist, and reads them with the query.
  template <int N>
  INLINE void update(const float* from, float* to, int64_t first, int64_t left, float decay,
                     float strength) const {
    const int64_t rows = op_.key_dim, width = op_.value_dim;
    F32 change[N] = {}, read[N] = {};
    for (int64_t k = 0; k < rows; k++) EACH(v, N) {
        if (v * kLanes % 16 == 0) prefetch(from + k * width + first + v * kLanes, 4096);
        change[v] =
            mul_add(splat(key_[k]), load_some(from + k * width + first + v * kLanes, left), change[v]);
      }
    EACH(v, N) change[v] = (load_some(value_ + first + v * kLanes, left) - change[v] * decay) * strength;
    for (int64_t k = 0; k < rows; k++) {
      F32 key = splat(key_[k]), query = splat(query_[k]);
      EACH(v, N) {
        F32 entry = mul_add(key, change[v], load_some(from + k * width + first + v * kLanes, left) * decay);
        store_some(to + k * width + first + v * kLanes, left, entry);
        read[v] = mul_add(query, entry, read[v]);
      }
    }
    EACH(v, N) store_some(read_ + first + v * kLanes, left, read[v]);
  }

  void step(int64_t r, const float* from, float* to) const {
    const int64_t keys = op_.key_dim, values = op_.value_dim, heads = op_.decay.cols;
    const int64_t shared = op_.key_heads * keys, key_head = head_ / (heads / op_.key_heads);
    float* recent = to + keys * values;
    if (from != to) std::copy(from + keys * values, from + op_.states.cols, recent);
    convolve(r, key_head * keys, keys, recent, query_);
    convolve(r, shared + key_head * keys, keys, recent + keys, key_);
    convolve(r, 2 * shared + head_ * values, values, recent + 2 * keys, value_);
    to_length(query_, 1 / std::sqrt(float(keys))), to_length(key_, 1);

    const float *gates = op_.x[r] + op_.taps.cols, *logits = gates + heads * values + head_;
    float time = logits[heads] + op_.decay[1][head_];
    float decay = std::exp(-std::exp(op_.decay[0][head_]) * (time > 20 ? time : std::log1p(std::exp(time))));
    float strength = 1 / (1 + std::exp(-logits[0]));
    constexpr int kWide = kLanes == 16 ? 8 : 4;  // as many as the registers hold
    int64_t first = 0;
    for (; first + kWide * kLanes <= values; first += kWide * kLanes)
      update<kWide>(from, to, first, kLanes, decay, strength);
    for (; first < values; first += kLanes) update<1>(from, to, first, values - first, decay, strength);
    if (op_.commit) return;

    normalize(read_, op_.norm, read_, values);
    for (int64_t i = 0; i < values; i += kLanes) {
      F32 gate = load_some(gates + head_ * values + i, values - i);
      store_some(op_.out[r] + head_ * values + i, values - i,
                 load_some(read_ + i, values - i) * gate * sigmoid(gate));
    }
  }

  const Recur& op_;
  const int64_t req_index_, head_;
  const StateSlots slots_;
  float *const spare_, *const query_, *const key_, *const value_, *const read_;
};

inline void recur(Pool& pool, const Recur& op) {
  const int64_t heads = op.decay.cols;
  int64_t *requests = pool.shared<int64_t>(op.batch.drafts.rows), count = 0;
  for (int64_t r = 0; r < *(op.commit ? op.batch.outputs : op.batch.count); r++) {
    const Row& row = op.batch.rows[r];
    bool busy = !op.commit || (row.node && op.batch.chosen[r] != kOffPath);
    for (int64_t i = 0; busy && i < count; i++) busy = requests[i] != row.req_index;
    if (busy) requests[count++] = row.req_index;
  }
  auto scratch = pool.per_thread<float>(DeltaHead::scratch_size(op));
  pool.run(count * heads, 1, [&](int64_t item, int thread) {
    DeltaHead(op, requests[item / heads], item % heads, scratch[thread]).run();
  });
}
