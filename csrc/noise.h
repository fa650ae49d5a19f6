// Random numbers as a function of (seed, position, stream, token id).
// specfast/backends/noise.py is the definition; this follows it.
#pragma once

#include "maths.h"

enum Stream : uint32_t { kDraw, kProposal, kTest, kRedraw };

template <class T>
INLINE T scramble(T x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

class Noise {
 public:
  static constexpr float kLargestGumbel = 22.2f;  // above -log(2^-32)

  Noise(uint64_t seed, int64_t position, Stream stream) {
    uint32_t low = uint32_t(seed), high = uint32_t(seed >> 32), counter = uint32_t(position) * 4 + stream;
    first_ = scramble(scramble(scramble(low ^ 0x9e3779b9u) + high) ^ counter);
    second_ = scramble(scramble(scramble(high ^ 0x85ebca6bu) + counter) ^ low);
  }

  // Returns a number strictly between 0 and 1 for each token id.
  F32 uniform(I32 ids) const {
    U32 bits = scramble(scramble((U32)ids ^ first_) + second_);
    return min((to_float((I32)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  }

  // -log(-log(1 - u)). Small u, where floats are dense, gives the tail that picks rare tokens.
  F32 gumbel(I32 ids) const {
    F32 u = uniform(ids);
    return -log(select(u < 0.25f, log_ratio(u / (2 - u)), -log(1 - u)));
  }

 private:
  uint32_t first_, second_;
};
