#pragma once

// Cheaper float32 forms on the special-function unit, for products of narrow operands. Each is within about 1e-6,
// relative to its result. tanh.approx is not among them: 1 + tanh(x) would lose an activation's whole negative tail.

#include "targets/cuda/kernel/math.cuh"

namespace kernel {

constexpr f32 kLog2E = 1.442695041F;

FN f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FN f32 quick_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FN f32 div(f32 x, f32 y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

FN f32 exp(f32 x) { return quick_exp2(x * kLog2E); }
FN f32 scaled_exp(f32 x, f32 scale, f32 log2_height) { return quick_exp2(x * (scale * kLog2E) + log2_height); }
FN f32 scaled_sigmoid(f32 x, f32 scale) { return quick_reciprocal(1 + quick_exp2(x * (scale * -kLog2E))); }
FN f32 sigmoid(f32 x) { return scaled_sigmoid(x, 1); }
FN f32 silu(f32 x) { return x * sigmoid(x); }
FN f32 gelu_tanh(f32 x) {
  return x * quick_reciprocal(1 + quick_exp2(x * (-1.59576912F * kLog2E - 0.0713548163F * kLog2E * (x * x))));
}

/// `height` times the normal distribution function at `scale * x`. Its lower tail is 2 to a polynomial, which falls
/// without bound. Both numbers fold into the coefficients.
FN f32 normal_distribution(f32 x, f32 scale, f32 height, f32 log2_height) {
  const f32 t = abs(x);
  const f32 s = scale;
  const f32 high =
      -0.0522073796F * s * s * s + t * (0.00717617215F * s * s * s * s + t * (-0.000475633305F * s * s * s * s * s));
  const f32 tail = quick_exp2(log2_height - 1 + t * (-1.15105614F * s + t * (-0.459462796F * s * s + t * high)));
  return x > 0 ? height - tail : tail;
}

FN f32 gelu(f32 x) { return x * normal_distribution(x, 1, 1, 0); }
FN f32 one_plus_erf(f32 x, f32 scale, f32 height, f32 log2_height) {
  return normal_distribution(x, 1.41421356F * scale, 2 * height, log2_height + 1);
}

}  // namespace kernel
