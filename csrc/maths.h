// Vector arithmetic that needs nothing but an instruction set's primitives.
#pragma once

constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE I32 lane_ids() {
  constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(ids);
}

INLINE F32 select(I32 mask, F32 yes, F32 no) { return (F32)((mask & (I32)yes) | (~mask & (I32)no)); }

// Each of these gives back a NaN in its first argument.
INLINE F32 max(F32 a, F32 b) { return b > a ? b : a; }
INLINE F32 min(F32 a, F32 b) { return b < a ? b : a; }
INLINE F32 clamp(F32 x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// The larger of a peak and |x|. It compares bits, so a NaN always wins.
INLINE F32 max_magnitude(F32 peak, F32 x) {
  I32 bits = (I32)x & 0x7fffffff;
  return (F32)(bits > (I32)peak ? bits : (I32)peak);
}

INLINE float sum_lanes(F32 x) {
  UNROLL for (int n = kLanes / 2; n > 0; n /= 2) UNROLL for (int i = 0; i < n; i++) x[i] += x[i + n];
  return x[0];
}

INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

INLINE F32 nearest(F32 x) { return (x + kRounder) - kRounder; }
INLINE I32 nearest_int(F32 x) { return (I32)((U32)(x + kRounder) - (U32)splat(kRounder)); }

// A vector of floats, of which only the first `left` may exist.
INLINE F32 load_some(const float* from, int64_t left, float fill = 0) {
  if (left >= kLanes) return load<F32>(from);
  F32 x = splat(fill);
  for (int i = 0; i < left; i++) x[i] = from[i];
  return x;
}

INLINE void store_some(float* to, int64_t left, F32 x) {
  if (left >= kLanes) return store(to, x);
  for (int i = 0; i < left; i++) to[i] = x[i];
}

// Takes x up to 88. Returns zero below -87, so that no result is subnormal.
INLINE F32 bounded_exp(F32 x) {
  // x = n * log(2) + r. The low bits of `rounded` are those of the exponent of 2 ** n.
  F32 rounded = mul_add(x, splat(1.44269504f), splat(kRounder + 127)), n = rounded - (kRounder + 127);
  F32 r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
  F32 series = splat(0.0082902295f);  // a minimax fit, with a relative error of 1e-7
  for (float term : {0.0418983908f, 0.166676401f, 0.499991461f, 0.999999705f, 1.f})
    series = mul_add(series, r, splat(term));
  return x < -87.f ? F32{} : series * (F32)((U32)rounded << 23);
}

INLINE F32 exp(F32 x) { return bounded_exp(min(x, splat(88.f))); }

// log((1 + s) / (1 - s)) for |s| up to 0.18.
INLINE F32 log_ratio(F32 s) {
  F32 series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = mul_add(series, s * s, splat(term));
  return series * s;
}

// The argument must be positive and normal.
INLINE F32 log(F32 x) {
  I32 exponent = ((I32)x - (I32)splat(0.70710678f)) >> 23;
  F32 mantissa = (F32)((U32)x - ((U32)exponent << 23));
  return mul_add(to_float(exponent), splat(0.69314718f), log_ratio((mantissa - 1) / (mantissa + 1)));
}

// The largest of n floats, where n is a multiple of kLanes. It passes over NaN.
inline float largest(const float* x, int64_t n) {
  F32 peak = splat(-kInfinity);
  for (int64_t i = 0; i < n; i += kLanes) peak = max(peak, load<F32>(x + i));
  float result = peak[0];
  for (int i = 1; i < kLanes; i++) result = peak[i] > result ? peak[i] : result;
  return result;
}

// Writes exp(x - shift) for n floats, a multiple of kLanes, and returns their sum.
inline float exponentiate(const float* x, float shift, float* out, int64_t n) {
  F32 sum = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    F32 e = exp(load<F32>(x + i) - shift);
    store(out + i, e);
    sum += e;
  }
  return sum_lanes(sum);
}
