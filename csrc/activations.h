// The activation functions. specfast/backends/base.py defines them.
#pragma once

#include "maths.h"

constexpr float kSoftcap = 30, kSwigluLimit = 7, kSwigluAlpha = 1.702f;

INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }

// Near zero the exponential form cancels, so there it is six terms of Lambert's continued fraction.
INLINE F32 tanh(F32 x) {
  F32 s = x * x;
  F32 fraction = x * ((21 * s + 1260) * s + 10395) / (((s + 210) * s + 4725) * s + 10395);
  return s < 1.f ? fraction : 1 - 2 / (exp(2 * x) + 1);
}

INLINE F32 activate(Activation activation, F32 y) {
  switch (activation) {
    case Activation::silu: return y / (1 + exp(-y));
    case Activation::gelu: return y / (1 + exp(-y * (1.59576912f + 0.0713548163f * y * y)));  // the tanh form
    case Activation::relu: return max(y, F32{});
    case Activation::sigmoid: return sigmoid(y);
    case Activation::softcap: return kSoftcap * tanh(y / kSoftcap);
    default: return y;
  }
}

INLINE F32 activate_gated(Activation activation, F32 gate, F32 up) {
  if (activation != Activation::clamped_swiglu) return activate(activation, gate) * up;
  gate = min(gate, splat(kSwigluLimit));
  return gate / (1 + exp(-kSwigluAlpha * gate)) * (clamp(up, -kSwigluLimit, kSwigluLimit) + 1);
}
