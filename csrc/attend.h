// Paged attention for prefill, plain decoding and trees.
//
// A query's scores are lined up by position before the softmax, and its values are added in that
// order. So a tree node gets the bits that it would get if its ancestors were already committed.
// What a query may not see is left out, never multiplied by zero: a recycled page may hold NaN.
#pragma once

#include "tile.h"

constexpr int64_t kQueries = 24;  // queries that share one read of a head's cache

// A run of one sequence's rows, and one KV head.
template <class T>
class Attention {
 public:
  static int64_t scratch_size(int64_t queries, int64_t width, int64_t span) {
    return queries * (2 * width + span + 1);
  }

  Attention(const Attend& op, int64_t head, int64_t first, int64_t rows, int64_t span, float* scratch)
      : op_(op),
        cache_(op.cache),
        rows_(op.batch.rows + first),
        head_(head),
        first_(first),
        span_(span),
        group_(op.out.cols / cache_.head_dim / cache_.heads),
        count_(rows * group_),
        queries_(scratch),
        sums_(queries_ + count_ * cache_.width),
        scores_(sums_ + count_ * cache_.width),
        totals_(scores_ + count_ * span) {
    for (int64_t r = 0; r < rows; r++) {
      shared_ = std::min(shared_, rows_[r].base);
      end_ = std::max(end_, rows_[r].base + kNodes - __builtin_clzll(rows_[r].ancestors));
      begin_ = std::min(begin_, start(rows_[r]));
      common_ = std::max(common_, start(rows_[r]));
    }
    common_ = std::min(common_, shared_);
  }

  void run() {
    int64_t d = cache_.head_dim, width = cache_.width;
    for (int64_t q = 0; q < count_; q++) {
      const float* query = op_.qkv[first_ + q / group_] + column(q);
      for (int64_t i = 0; i < d; i++) queries_[q * width + i] = query[i] * op_.scale;
      std::fill_n(scores_ + q * span_, round_up(end_, kPage), 0.f);
    }
    std::fill_n(sums_, count_ * width, 0.f);
    score();
    for (int64_t q = 0; q < count_; q++) totals_[q] = softmax(rows_[q / group_], scores_ + q * span_);
    for (int64_t q = 0; q < count_; q += group_) {
      int64_t first = start(rows_[q / group_]);
      add_values(q, group_, first, common_, first);
    }
    add_values(0, count_, common_, shared_, common_);
    for (int64_t q = 0; q < count_; q += group_) {
      const Row& row = rows_[q / group_];
      int64_t first = std::max(shared_, start(row)), position = row.base;
      add_values(q, group_, first, row.base, first);
      for (uint64_t bits = row.ancestors; bits; bits &= bits - 1, position++) {
        int64_t index = row.base + __builtin_ctzll(bits);
        if (position >= first) add_values(q, group_, index, index + 1, position);
      }
    }
    for (int64_t q = 0; q < count_; q++) {
      float* out = op_.out[first_ + q / group_] + column(q);
      for (int64_t i = 0; i < d; i++) out[i] = sums_[q * width + i] / totals_[q];
    }
  }

 private:
  // The first position in the row's window. No row's own position lies beyond its last entry.
  int64_t start(const Row& row) const {
    int64_t own = std::clamp<int64_t>(row.position, 0, row.base + __builtin_popcountll(row.ancestors) - 1);
    return std::max<int64_t>(own + 1 - op_.window, 0);
  }
  int64_t column(int64_t q) const { return (head_ * group_ + q % group_) * cache_.head_dim; }
  int64_t page(int64_t index) const { return cache_.page(op_.layer, head_, rows_->req_index, index); }

  // Bytes from the page of `index` to the sequence's next one, or after the last to its first.
  int64_t to_next_page(int64_t index) const {
    int64_t next = round_up(index + 1, kPage);
    return (page(next < end_ ? next : begin_) - page(index)) * int64_t(sizeof(T));
  }

  void score() {
    for (int64_t index = begin_ - begin_ % kPage; index < end_; index += kPage) {
      const T* keys = static_cast<const T*>(cache_.keys) + page(index);
      int64_t ahead = to_next_page(index);
      for_row_runs(count_, [&](int64_t q, auto length) {
        accumulate<length>({queries_ + q * cache_.width, cache_.width}, Strided<const T>{keys, kPage},
                           cache_.head_dim, {scores_ + q * span_ + index, span_}, ahead);
      });
    }
  }

  // Leaves the row's weights in the order of their positions, and returns their sum.
  float softmax(const Row& row, float* scores) const {
    int64_t n = row.base, first = start(row);
    for (uint64_t bits = row.ancestors; bits; bits &= bits - 1)
      scores[n++] = scores[row.base + __builtin_ctzll(bits)];
    while (n % kLanes) scores[n++] = -kInfinity;
    while (first % kLanes) scores[--first] = -kInfinity;
    return exponentiate(scores + first, largest(scores + first, n - first), scores + first, n - first);
  }

  // Adds cache entries [begin, end) to `count` queries' sums, with the weights from `position` on.
  void add_values(int64_t first, int64_t count, int64_t begin, int64_t end, int64_t position) {
    int64_t width = cache_.width;
    for (int64_t index = begin, n; index < end; index += n, position += n) {
      n = std::min(end - index, kPage - index % kPage);
      const T* values = static_cast<const T*>(cache_.values) + page(index) + index % kPage * width;
      int64_t ahead = to_next_page(index);
      for_row_runs(count, [&](int64_t q, auto length) {
        for (int64_t i = 0; i < width; i += kTile)
          accumulate<length>({scores_ + (first + q) * span_ + position, span_},
                             Strided<const T>{values + i, width}, n, {sums_ + (first + q) * width + i, width},
                             ahead);
      });
    }
  }

  const Attend& op_;
  const KVCache& cache_;
  const Row* rows_;
  const int64_t head_, first_, span_, group_, count_;
  float *const queries_, *const sums_, *const scores_, *const totals_;
  // Some row sees each of the entries [begin_, end_), and all rows see [common_, shared_).
  int64_t begin_ = std::numeric_limits<int64_t>::max(), end_ = 0;
  int64_t common_ = 0, shared_ = std::numeric_limits<int64_t>::max();
};

template <class T>
void attend_as(Pool& pool, const Attend& op) {
  const KVCache& cache = op.cache;
  const Row* rows = op.batch.rows;
  int64_t count = *op.batch.count, group = op.out.cols / cache.head_dim / cache.heads;
  int64_t most = ceil_div(kQueries, group), runs = 0, span = 0;
  int64_t* starts = pool.shared<int64_t>(count + 1);
  for (int64_t r = 0; r < count; r++) {
    if (r == 0 || rows[r].req_index != rows[r - 1].req_index || r - starts[runs - 1] == most)
      starts[runs++] = r;
    span = std::max(span, round_up(rows[r].base + kNodes, kPage));
  }
  starts[runs] = count;
  auto scratch = pool.per_thread<float>(Attention<T>::scratch_size(most * group, cache.width, span));
  pool.run(cache.heads * runs, 1, [&](int64_t item, int thread) {
    int64_t first = starts[item % runs], last = starts[item % runs + 1];
    Attention<T>(op, item / runs, first, last - first, span, scratch[thread]).run();
  });
}

inline void attend(Pool& pool, const Attend& op) {
  op.cache.half ? attend_as<Half>(pool, op) : attend_as<float>(pool, op);
}
