// RoPE, computed on the fly. It turns the last `pairs` pairs of neighbours of a vector.
#pragma once

#include "common.cuh"

// The frequency of the pair at `column`, or 0 if it is not turned. Load it before waiting for the position.
DEVICE float frequency_at(const float* frequencies, int pairs, int column, int width) {
  const int pair = pairs - (width - column) / 2;
  return pair >= 0 ? frequencies[pair] : 0.0f;
}

struct Rotation {
  float cos = 1.0f, sin = 0.0f;

  // The angle is a rounded FP32 product, as in training. Near a million tokens it needs sincosf's full range reduction.
  DEVICE Rotation(int position, float frequency) {
    if (frequency != 0.0f) sincosf(__fmul_rn(static_cast<float>(position), frequency), &sin, &cos);
  }

  DEVICE explicit Rotation(float2 cos_and_sin) : cos(cos_and_sin.x), sin(cos_and_sin.y) {}

  DEVICE Rotation inverse() const { return Rotation(make_float2(cos, -sin)); }

  DEVICE float2 operator()(float2 v) const {
    return make_float2(fmaf(v.x, cos, -__fmul_rn(v.y, sin)), fmaf(v.x, sin, __fmul_rn(v.y, cos)));
  }
};

DEVICE float2 load_pair(const float* from) { return *reinterpret_cast<const float2*>(from); }
DEVICE void store_pair(half* to, float2 v) { *reinterpret_cast<half2*>(to) = __floats2half2_rn(v.x, v.y); }
