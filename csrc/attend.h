// Paged attention for prefill, plain decoding and trees.
//
// A query's scores are lined up by position before the softmax, and its values are added in that
// order. So a tree node gets the bits that it would get if its ancestors were already committed.
// What a query may not see is left out, never multiplied by zero: a recycled page may hold NaN.
#pragma once

#include "tile.h"

constexpr int64_t kQueries = 24;  // queries that share one read of a head's cache
constexpr int kValuePages = 4;    // pages of values that are added while the sums stay in registers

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
      for (int64_t i = 0; i < d; i++) queries_[i * count_ + q] = query[i] * op_.scale;
    }
    std::fill_n(sums_, count_ * width, 0.f);
    score();
    for (int64_t q = 0; q < count_; q++) totals_[q] = softmax(q);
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
  int64_t query_head(int64_t q) const { return head_ * group_ + q % group_; }
  int64_t column(int64_t q) const { return query_head(q) * cache_.head_dim; }
  float* score_at(int64_t q, int64_t index) const {
    return scores_ + (index / kPage * count_ + q) * kPage + index % kPage;
  }
  int64_t page(int64_t index) const { return cache_.page(op_.layer, head_, rows_->req_index, index); }

  // Elements from the page of `index` to the one so many pages on, or past the end to the sequence's first.
  int64_t to_later_page(int64_t index, int pages) const {
    int64_t later = index - index % kPage + pages * kPage;
    return page(later < end_ ? later : begin_) - page(index);
  }

  // kTiles pages go side by side, and a lone last one beside itself.
  void score() {
    for (int64_t index = begin_ - begin_ % kPage; index < end_; index += kTiles * kPage) {
      bool alone = index + kPage >= end_;
      Strided<const T> keys = {static_cast<const T*>(cache_.keys) + page(index), kPage,
                               alone ? 0 : to_later_page(index, 1)};
      int64_t ahead[kTiles];
      EACH(t, kTiles) ahead[t] = (to_later_page(index, kTiles + t) - t * keys.tile_stride) * sizeof(T);
      for_row_runs(count_, [&](int64_t q, auto length) {
        Sums<length> sums = {};
        sums.template add<1>(queries_ + q, count_, keys, cache_.head_dim, ahead);
        sums.write({score_at(q, index), kPage, alone ? 0 : count_ * kPage});
      });
    }
  }

  // Leaves the query's weights in the order of their positions, and returns their sum with the sink's.
  float softmax(int64_t q) const {
    const Row& row = rows_[q / group_];
    int64_t n = row.base, first = start(row);
    for (uint64_t bits = row.ancestors; bits; bits &= bits - 1)
      *score_at(q, n++) = *score_at(q, row.base + __builtin_ctzll(bits));
    while (n % kPage) *score_at(q, n++) = -kInfinity;
    while (first % kPage) *score_at(q, --first) = -kInfinity;
    float *const begin = score_at(q, first), *const end = begin + (n - first) * count_;
    const float sink = op_.sinks ? op_.sinks[query_head(q)] : -kInfinity;
    F32 peaks = splat(sink), total = {};
    for (float* page = begin; page < end; page += count_ * kPage) {
      F32 peak = splat(-kInfinity);
      EACH_VECTOR(v) peak = max(peak, load<F32>(page + v * kLanes));
      peaks = max(peaks, peak);
    }
    const float peak = largest(reinterpret_cast<const float*>(&peaks), kLanes);
    for (float* page = begin; page < end; page += count_ * kPage)
      EACH_VECTOR(v) {
        F32 weights = bounded_exp(load<F32>(page + v * kLanes) - peak);
        store(page + v * kLanes, weights);
        total += weights;
      }
    return sum_lanes(total) + bounded_exp(splat(sink - peak))[0];
  }

  // Entries of one page.
  struct Values {
    const T* first;
    const float* weights;  // those of query 0
    int64_t count, ahead;
  };

  // Adds cache entries [begin, end) to `count` queries' sums, with the weights from `position` on.
  // Only a single entry may lie elsewhere than at its position.
  void add_values(int64_t first, int64_t count, int64_t begin, int64_t end, int64_t position) {
    const int64_t width = cache_.width;
    for (int64_t index = begin; index < end;) {
      Values pages[kValuePages];
      int used = 0;
      for (int64_t n; used < kValuePages && index < end; index += n, position += n) {
        n = std::min(end - index, kPage - index % kPage);
        pages[used++] = {static_cast<const T*>(cache_.values) + page(index) + index % kPage * width,
                         score_at(0, position), n, to_later_page(index, kValuePages) * int64_t(sizeof(T))};
      }
      for_row_runs(count, [&](int64_t run, auto length) {
        for (int64_t i = 0; i < width; i += kTiles * kTile) {
          int64_t beside = i + kTile < width ? kTile : 0;  // A lone last tile goes beside itself.
          Strided<float> stored = {sums_ + (first + run) * width + i, width, beside};
          Sums<length> sums;
          sums.read(stored);
          for (const Values* page = pages; page < pages + used; page++) {
            const int64_t ahead[] = {page->ahead, page->ahead};
            sums.template add<kPage>(page->weights + (first + run) * kPage, 1,
                                     Strided<const T>{page->first + i, width, beside}, page->count, ahead);
          }
          sums.write(stored);
        }
      });
    }
  }

  const Attend& op_;
  const KVCache& cache_;
  const Row* rows_;
  const int64_t head_, first_, group_, count_;
  float* const queries_;  // [head_dim][count_]
  float* const sums_;     // [count_][width]
  float* const scores_;   // [pages][count_][kPage]
  float* const totals_;   // [count_]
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
