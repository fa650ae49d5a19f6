// One row's logits under a request's settings, and the draws from them.
#pragma once

#include "noise.h"

// Keeps the `count` largest scores offered, best first. Among equals the earlier offer wins.
struct Ranking {
  int64_t* tokens;
  float* scores;
  int64_t count;

  void clear() {
    std::fill_n(tokens, count, 0);
    std::fill_n(scores, count, -kInfinity);
  }
  float floor() const { return scores[count - 1]; }

  INLINE void offer(int64_t first_token, F32 offered) {
    if (!any(offered > floor())) return;
    for (int lane = 0; lane < kLanes; lane++) {
      if (!(offered[lane] > floor())) continue;
      int64_t i = count - 1;
      for (; i > 0 && offered[lane] > scores[i - 1]; i--)
        scores[i] = scores[i - 1], tokens[i] = tokens[i - 1];
      scores[i] = offered[lane], tokens[i] = first_token + lane;
    }
  }
};

class Distribution {
 public:
  static int64_t padded(int64_t vocabulary) { return round_up(vocabulary, 4 * kLanes); }
  static int64_t scratch_size(int64_t vocabulary) { return 2 * padded(vocabulary); }

  // Applies the settings to row r of the logits, which may be narrower than the sampler's vocabulary.
  // With `target_ids`, each logit takes the bias, the count and the noise of the token that is named there.
  Distribution(Matrix<const float> logits, const ForwardBatch& batch, int64_t r, const Sampler& sampler,
               float* scratch, const int32_t* target_ids = nullptr, const int32_t* mask = nullptr)
      : row_(batch.rows[r]),
        settings_(sampler.settings[row_.req_index]),
        seed_(sampler.seeds[row_.req_index]),
        target_ids_(target_ids),
        width_(logits.cols),
        size_(padded(target_ids ? logits.cols : sampler.bias.cols)),
        scores_(scratch),
        weights_(scratch + size_) {
    valid_ = adjust(logits[r], logits.cols, batch.drafts[row_.req_index], sampler, mask);
    if (!valid_) {
      std::fill_n(scores_, size_, -kInfinity);
      scores_[0] = 0;
    }
    if (settings_.temperature > 0) filter(logits.cols);
  }

  // Returns false if a logit is NaN or +inf, or if no token is left. Token 0 is then certain.
  bool valid() const { return valid_; }
  bool uses_rejection() const { return settings_.rejection != 0 && settings_.temperature > 0; }
  Noise noise(Stream stream) const { return Noise(seed_, row_.noise_position, stream); }

  // Ranks the tokens by score plus noise, so that the first is a draw.
  void rank(Stream stream, Ranking ranking) const {
    ranking.clear();
    Noise source = noise(stream);
    for (int64_t i = 0; i < size_; i += kLanes) {
      F32 scores = load<F32>(scores_ + i);
      if (settings_.temperature == 0)
        ranking.offer(i, scores);
      else if (any(scores + Noise::kLargestGumbel > ranking.floor()))
        ranking.offer(i, scores + source.gumbel(ids_at(i)));
    }
  }

  int64_t draw(Stream stream) const {
    int64_t token;
    float score;
    rank(stream, {&token, &score, 1});
    return token;
  }

  // Returns the softmax of the scores. The temperature must be above zero.
  const float* probabilities() {
    float total = exponentiate(scores_, 0, weights_, size_);
    for (int64_t i = 0; i < size_; i++) weights_[i] /= total;
    return weights_;
  }

  // Turns the distribution into max(0, p - q), unless that is all zero. probabilities() must come first.
  void subtract(const float* q, int64_t vocabulary) {
    I32 remains = {};
    for (int64_t i = 0; i < size_; i += kLanes) {
      F32 rest = load<F32>(weights_ + i) - load_some(q + i, vocabulary - i);
      I32 positive = rest > std::numeric_limits<float>::min();
      store(weights_ + i, select(positive, log(select(positive, rest, splat(1.f))), splat(-kInfinity)));
      remains |= positive;
    }
    if (any(remains)) std::swap(scores_, weights_);
  }

 private:
  INLINE I32 ids_at(int64_t first) const {
    I32 ids = lane_ids() + int32_t(first);
    if (!target_ids_) return ids;
    if (first + kLanes <= width_) return load<I32>(target_ids_ + first);
    for (int lane = 0; lane < width_ - first; lane++) ids[lane] = target_ids_[first + lane];
    return ids;
  }

  INLINE F32 penalize(F32 x, I32 seen) const {
    if (!any(seen != 0)) return x;
    x = select(seen != 0, select(x > 0, x / settings_.repetition, x * settings_.repetition), x);
    return x - select(seen > 1, to_float(seen >> 1) * settings_.frequency + settings_.presence, F32{});
  }

  // Applies the mask, bias and penalties. The row's drafted ancestors, itself included, count as output.
  bool adjust(const float* logits, int64_t n, const int64_t* drafts, const Sampler& sampler,
              const int32_t* mask) {
    const float* bias = sampler.bias[row_.req_index];
    char* seen = reinterpret_cast<char*>(weights_);
    const int32_t* counts = sampler.seen[row_.req_index];
    if (target_ids_) {
      for (int64_t i = 0; i < n; i++)
        scores_[i] = bias[target_ids_[i]], store(seen + i * 4, counts[target_ids_[i]]);
      bias = scores_;
    } else {
      __builtin_memcpy(seen, counts, n * 4);
    }
    __builtin_memset(seen + n * 4, 0, (size_ - n) * 4);
    for (uint64_t bits = row_.ancestors & ~uint64_t(1); bits; bits &= bits - 1) {
      int64_t token = drafts[__builtin_ctzll(bits)];
      if (token >= 0 && token < n) store(seen + token * 4, load<int32_t>(seen + token * 4) + 2);
    }
    I32 broken = {}, possible = {};
    for (int64_t i = 0; i < size_; i += kLanes) {
      F32 x = penalize(load_some(logits + i, n - i, -kInfinity) + load_some(bias + i, n - i),
                       load<I32>(seen + i * 4));
      if (mask && i < n)
        x = select((splat(mask[i / 32] >> i % 32) >> lane_ids() & 1) != 0, x, splat(-kInfinity));
      store(scores_ + i, x);
      broken |= ~(x < kInfinity), possible |= x > -kInfinity;
    }
    return any(possible) && !any(broken);
  }

  // Applies temperature, top-k, top-p and min-p. The best score becomes 0 and dropped ones -inf.
  void filter(int64_t n) {
    float peak = largest(scores_, size_), temperature = settings_.temperature;
    for (int64_t i = 0; i < size_; i++) scores_[i] = (scores_[i] - peak) / temperature;
    if (settings_.top_k > 0 && settings_.top_k < n) {
      std::fill_n(weights_, size_, 1.f);
      keep_best(settings_.top_k);
    }
    if (settings_.top_p > 0 && settings_.top_p < 1) {
      exponentiate(scores_, 0, weights_, size_);
      keep_best(settings_.top_p * weight_above(-kInfinity));
    }
    if (settings_.min_p > 0) {
      float floor = std::log(settings_.min_p);
      for (int64_t i = 0; i < size_; i++) scores_[i] = scores_[i] < floor ? -kInfinity : scores_[i];
    }
  }

  // Sums in chunks, since one float sum would lose the long tail.
  double weight_above(float cut) const {
    double total = 0;
    for (int64_t first = 0; first < size_; first += 64 * kLanes) {
      F32 sums[4] = {};
      for (int64_t i = first; i < std::min(first + 64 * kLanes, size_); i += 4 * kLanes)
        UNROLL for (int j = 0; j < 4; j++) sums[j] +=
            select(load<F32>(scores_ + i + j * kLanes) > cut, load<F32>(weights_ + i + j * kLanes), F32{});
      total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
  }

  // Keeps the fewest best tokens whose weights reach `needed`. No score is positive, so bisecting
  // the bits of the magnitude finds the last one kept without a sort.
  void keep_best(double needed) {
    uint32_t low = 0, high = load<uint32_t>(&kInfinity);
    while (low < high) {
      uint32_t middle = high - (high - low) / 2;
      if (weight_above(-load<float>(&middle)) < needed)
        low = middle;
      else
        high = middle - 1;
    }
    float cut = -load<float>(&low);
    double kept = weight_above(cut);
    for (int64_t i = 0; i < size_; i += kLanes) {
      F32 scores = load<F32>(scores_ + i);
      store(scores_ + i, select(scores < cut, splat(-kInfinity), scores));
      if (!any(scores == cut)) continue;
      for (int64_t tie = i; tie < i + kLanes; tie++) {
        if (scores_[tie] != cut) continue;
        if (kept < needed)
          kept += weights_[tie];
        else
          scores_[tie] = -kInfinity;
      }
    }
  }

  const Row& row_;
  const SamplingParams settings_;
  const uint64_t seed_;
  const int32_t* target_ids_;
  const int64_t width_, size_;
  float *scores_, *weights_;
  bool valid_;
};
