// CUDA's half and half2, on x86's F16C conversions.
#pragma once

#include "cuda_builtins.h"

namespace simt {

inline float widen(unsigned short bits) {
  float result;
  asm("vcvtph2ps %1, %0" : "=x"(result) : "x"(unsigned(bits)));
  return result;
}

inline unsigned short narrow(float x) {
  unsigned bits;
  asm("vcvtps2ph $0, %1, %0" : "=x"(bits) : "x"(x));  // 0: to nearest, ties to even
  return bits;
}

// Rounds towards zero and sets the last bit if that lost anything, so a second rounding to half sees no false tie.
inline float round_to_odd(double x) {
  float nearest = float(x);
  if (nearest == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs(nearest) > fabs(x))) | 1);
}

}  // namespace simt

struct half {
  unsigned short bits;
  half() = default;
  half(float x) : bits(simt::narrow(x)) {}
  operator float() const { return simt::widen(bits); }
};

struct alignas(4) half2 {
  half x, y;
};

using __half = half;
using __half2 = half2;

inline half __ushort_as_half(unsigned short bits) { return simt::reinterpret<half>(bits); }
inline unsigned short __half_as_ushort(half x) { return x.bits; }
inline float __half2float(half x) { return x; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half __int2half_rn(int x) { return float(x); }

inline half2 make_half2(half x, half y) { return {x, y}; }
inline half2 __halves2half2(half x, half y) { return {x, y}; }
inline half2 __half2half2(half x) { return {x, x}; }
inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline half2 __float2half2_rn(float x) { return {x, x}; }
inline half2 __float22half2_rn(float2 v) { return {v.x, v.y}; }
inline float2 __half22float2(half2 v) { return {v.x, v.y}; }
inline half __low2half(half2 v) { return v.x; }
inline half __high2half(half2 v) { return v.y; }
inline float __low2float(half2 v) { return v.x; }
inline float __high2float(half2 v) { return v.y; }

// A float has more than twice a half's digits, so one operation in float and a rounding equal one rounding.
#define SIMT_HALF_OPERATION(name, op)                                               \
  inline half name(half a, half b) { return float(a) op float(b); }                 \
  inline half2 name##2(half2 a, half2 b) { return {name(a.x, b.x), name(a.y, b.y)}; } \
  inline half operator op(half a, half b) { return name(a, b); }                    \
  inline half2 operator op(half2 a, half2 b) { return name##2(a, b); }
SIMT_HALF_OPERATION(__hadd, +)
SIMT_HALF_OPERATION(__hsub, -)
SIMT_HALF_OPERATION(__hmul, *)
#undef SIMT_HALF_OPERATION

inline half __hfma(half a, half b, half c) { return simt::round_to_odd(double(a) * double(b) + double(c)); }
inline half2 __hfma2(half2 a, half2 b, half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
