// The ops that write the KV cache: rope_store adds a batch's rows, and commit keeps the accepted ones.
#pragma once

#include "norm.h"

INLINE void narrow(float* to, F32 x) { store(to, x); }

// A number beyond float16's range becomes NaN, which ends its request with an error. An infinite key would
// not do that, since a score of minus infinity only hides its token.
INLINE void narrow(Half* to, F32 x) {
  I32 overflows = max(x, -x) > 65504.f;
  to_half(to, select(overflows, splat(std::numeric_limits<float>::quiet_NaN()), x));
}

// Writes n numbers `stride` apart, and zeros after them up to a whole vector.
template <class T>
INLINE void write_entry(T* to, int64_t stride, const float* from, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) {
    T narrowed[kLanes];
    narrow(narrowed, load_some(from + i, n - i));
    for (int j = 0; j < kLanes; j++) to[(i + j) * stride] = narrowed[j];
  }
}

// `angles` holds n / 2 cosines, then as many sines.
INLINE void rotate(float* x, const float* angles, int64_t n) {
  for (int64_t i = 0, half = n / 2; i < half; i += kLanes) {
    F32 a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
    F32 cos = load_some(angles + i, half - i), sin = load_some(angles + half + i, half - i);
    store_some(x + i, half - i, a * cos - b * sin);
    store_some(x + half + i, half - i, b * cos + a * sin);
  }
}

template <class T>
void rope_store_as(Pool& pool, const RopeStore& op) {
  const KVCache& cache = op.cache;
  int64_t d = cache.head_dim, rows = *op.batch.count;
  int64_t query_heads = op.qkv.cols / d - (op.queries_only ? 0 : 2 * cache.heads),
          group = query_heads / cache.heads;
  enum Part { queries, keys, values };
  auto transform = [&](float* x, Part part, int64_t position) {
    if (part < op.gains.rows) normalize(x, {op.gains[part], nullptr, op.eps}, x, d);
    if (part != values && op.rope.data) rotate(x, op.rope[position], d);
    if (part == queries && op.query_scales)
      for (int64_t i = 0; i < d; i++) x[i] *= op.query_scales[position];
  };
  pool.run(cache.heads, ceil_div(8, rows + 1), [&](int64_t head, int) {
    for (int64_t r = 0; r < rows; r++) {
      const Row& row = op.batch.rows[r];
      for (int64_t g = 0; g < group; g++)
        transform(op.qkv[r] + (head * group + g) * d, queries, row.position);
      if (op.queries_only) continue;
      float *key = op.qkv[r] + (query_heads + head) * d, *value = key + cache.heads * d;
      transform(key, keys, row.position);
      transform(value, values, row.position);
      int64_t index = row.base + row.node, page = cache.page(op.layer, head, row.req_index, index);
      write_entry(static_cast<T*>(cache.keys) + page + index % kPage, kPage, key, d);
      write_entry(static_cast<T*>(cache.values) + page + index % kPage * cache.width, 1, value, d);
    }
  });
}

inline void rope_store(Pool& pool, const RopeStore& op) {
  op.cache.half ? rope_store_as<Half>(pool, op) : rope_store_as<float>(pool, op);
}

// Rows move towards the root and parents go first, so none is overwritten before it has moved.
template <class T>
void commit_as(Pool& pool, const Commit& op) {
  const KVCache& cache = op.cache;
  T *keys = static_cast<T*>(cache.keys), *values = static_cast<T*>(cache.values);
  for (int64_t r = 0; r < *op.batch.outputs; r++) {
    const Row& row = op.batch.rows[r];
    int64_t from = row.base + row.node, to = row.position;
    if (op.batch.chosen[r] == kOffPath || from == to) continue;
    pool.run(cache.layers, 1, [&](int64_t layer, int) {
      for (int64_t head = 0; head < cache.heads; head++) {
        int64_t source = cache.page(layer, head, row.req_index, from),
                target = cache.page(layer, head, row.req_index, to);
        for (int64_t i = 0; i < cache.head_dim; i++) {
          keys[target + i * kPage + to % kPage] = keys[source + i * kPage + from % kPage];
          values[target + to % kPage * cache.width + i] = values[source + from % kPage * cache.width + i];
        }
      }
    });
  }
}

inline void commit(Pool& pool, const Commit& op) {
  op.cache.half ? commit_as<Half>(pool, op) : commit_as<float>(pool, op);
}
