// What CUDA gives a kernel without an #include. The shim puts this ahead of every unit.
#pragma once

#include "simt.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __restrict__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

// All fibres share one OS thread, so this is one copy for the block. It also gathers a unit's shared variables, and
// nothing else, in its TLS segment, which the runtime poisons. GCC ignores a section attribute inside templates.
#define __shared__ static thread_local

// `__shared__ alignas(32) T x` would put a standard attribute among the specifiers, where only GNU's may stand.
#define alignas(what) __attribute__((aligned(simt::alignment<what>())))

typedef __SIZE_TYPE__ size_t;
constexpr int warpSize = simt::WARP_SIZE;

namespace simt {

template <size_t BYTES>
constexpr size_t alignment() { return BYTES; }
template <class T>
constexpr size_t alignment() { return alignof(T); }

// Between types of different sizes, the low bytes.
template <class To, class From>
inline To reinterpret(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  return to;
}

// Hides where a value came from, so that the compiler cannot fuse the operations on either side of it.
inline float rounded(float x) {
  asm("" : "+x"(x));
  return x;
}

inline int lane() { return threadIdx.x % WARP_SIZE; }

// The first lane of the caller's segment.
inline int segment_start(int width, Site site) {
  if (width < 1 || width > WARP_SIZE || (width & (width - 1)))
    fail(site, "a shuffle's width is %d; it must be a power of two up to 32", width);
  return lane() & -width;
}

template <class T>
inline T shuffle_value(unsigned mask, T value, int source_lane, Site site) {
  static_assert(sizeof(T) <= sizeof(unsigned long long), "a shuffle moves at most 8 bytes");
  return reinterpret<T>(shuffle(mask, reinterpret<unsigned long long>(value), source_lane, site));
}

// Keeps an argument out of template deduction, so that it converts as it would for CUDA's overloads.
template <class T>
struct Converted {
  using Type = T;
};

}  // namespace simt

// Vector types. The compiler's alignment sanitizer reports an access through a misaligned pointer to one.

#define SIMT_VECTORS(name, T)                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };          \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }        \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMT_VECTORS(char, signed char)
SIMT_VECTORS(uchar, unsigned char)
SIMT_VECTORS(short, short)
SIMT_VECTORS(ushort, unsigned short)
SIMT_VECTORS(int, int)
SIMT_VECTORS(uint, unsigned)
SIMT_VECTORS(float, float)
#undef SIMT_VECTORS

template <class T>
inline T __ldg(const T* address) { return *address; }

// Barriers and warp collectives.

inline void __syncthreads(simt::Site site = {}) { simt::sync_block(false, site); }
inline int __syncthreads_count(int predicate, simt::Site site = {}) { return simt::sync_block(predicate, site); }
inline int __syncthreads_or(int predicate, simt::Site site = {}) { return simt::sync_block(predicate, site) != 0; }
inline void __syncwarp(unsigned mask = simt::FULL_MASK, simt::Site site = {}) { simt::sync_warp(mask, site); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
[[noreturn]] inline void __trap(simt::Site site = {}) { simt::fail(site, "the kernel trapped"); }

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, simt::Site site = {}) {
  return simt::shuffle_value(mask, value, simt::segment_start(width, site) + (source & (width - 1)), site);
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, simt::Site site = {}) {
  int source = simt::lane() ^ (flip & (warpSize - 1));
  int end = simt::segment_start(width, site) + width;
  return simt::shuffle_value(mask, value, source < end ? source : simt::lane(), site);
}

template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, simt::Site site = {}) {
  int source = simt::lane() - int(delta % warpSize);
  return simt::shuffle_value(mask, value, source >= simt::segment_start(width, site) ? source : simt::lane(), site);
}

template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, simt::Site site = {}) {
  int source = simt::lane() + int(delta % warpSize);
  int end = simt::segment_start(width, site) + width;
  return simt::shuffle_value(mask, value, source < end ? source : simt::lane(), site);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, simt::Site site = {}) {
  return simt::ballot(mask, predicate, site);
}
inline int __any_sync(unsigned mask, int predicate, simt::Site site = {}) {
  return simt::ballot(mask, predicate, site) != 0;
}
inline int __all_sync(unsigned mask, int predicate, simt::Site site = {}) {
  return simt::ballot(mask, !predicate, site) == 0;
}
template <class T>
inline unsigned __match_any_sync(unsigned mask, T value, simt::Site site = {}) {
  return simt::match_any(mask, simt::reinterpret<unsigned long long>(value), site);
}

// Floating point. Outside the _rn functions the compiler fuses a * b + c, as NVRTC does.

extern "C" {
float sqrtf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), fabsf(float);
float floorf(float), ceilf(float), truncf(float), roundf(float), rintf(float), nearbyintf(float);
float powf(float, float), fmodf(float, float), copysignf(float, float), fmaf(float, float, float);
float ldexpf(float, int), scalbnf(float, int), frexpf(float, int*);
void sincosf(float, float*, float*);
double sqrt(double), exp(double), exp2(double), log(double), log2(double), sin(double), cos(double), fabs(double);
double floor(double), rint(double), pow(double, double), fmod(double, double), fma(double, double, double);
void sincos(double, double*, double*);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
}

// Inline, because libm's are calls, and these sit in the hottest loops. A NaN loses to a number.
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline bool signbit(float x) { return __builtin_signbit(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return simt::rounded(a) + simt::rounded(b); }
inline float __fsub_rn(float a, float b) { return simt::rounded(a) - simt::rounded(b); }
inline float __fmul_rn(float a, float b) { return simt::rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return simt::rounded(a / b); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __int2float_rn(int x) { return float(x); }

// Saturates, and turns NaN into 0.
inline int __float2int_rn(float x) {
  if (x != x) return 0;
  return x >= 0x1p31f ? __INT_MAX__ : x <= -0x1p31f ? -__INT_MAX__ - 1 : int(rintf(x));
}

inline unsigned __float_as_uint(float x) { return simt::reinterpret<unsigned>(x); }
inline int __float_as_int(float x) { return simt::reinterpret<int>(x); }
inline float __uint_as_float(unsigned x) { return simt::reinterpret<float>(x); }
inline float __int_as_float(int x) { return simt::reinterpret<float>(x); }

// Integers.

#define SIMT_MIN_MAX(Result, A, B)                                        \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; }   \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define SIMT_MIN_MAX_OF_WIDTH(T)                    \
  SIMT_MIN_MAX(T, T, T)                             \
  SIMT_MIN_MAX(unsigned T, unsigned T, unsigned T)  \
  SIMT_MIN_MAX(unsigned T, T, unsigned T)           \
  SIMT_MIN_MAX(unsigned T, unsigned T, T)
SIMT_MIN_MAX_OF_WIDTH(int)
SIMT_MIN_MAX_OF_WIDTH(long)
SIMT_MIN_MAX_OF_WIDTH(long long)
#undef SIMT_MIN_MAX_OF_WIDTH
#undef SIMT_MIN_MAX
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline int abs(int x) { return x < 0 ? -x : x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

// Three bits of each selector count: unlike the prmt instruction, the intrinsic does not replicate signs.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  auto pick = [&](int i) { return unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// As in CUDA, the overloads make a call that mixes signed and unsigned words ambiguous.
inline int __dp4a(int a, int b, int sum) {
  auto term = [&](int i) { return (signed char)(a >> 8 * i) * (signed char)(b >> 8 * i); };
  return sum + term(0) + term(1) + term(2) + term(3);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  auto term = [&](int i) { return (a >> 8 * i & 0xff) * (b >> 8 * i & 0xff); };
  return sum + term(0) + term(1) + term(2) + term(3);
}

// Atomics. A fibre runs undisturbed until it waits, so plain reads and writes will do.

#define SIMT_ATOMIC(name, result)                                         \
  template <class T>                                                      \
  inline T name(T* address, typename simt::Converted<T>::Type value) {    \
    T old = *address;                                                     \
    *address = result;                                                    \
    return old;                                                           \
  }
SIMT_ATOMIC(atomicAdd, old + value)
SIMT_ATOMIC(atomicMax, max(old, value))
SIMT_ATOMIC(atomicMin, min(old, value))
SIMT_ATOMIC(atomicOr, old | value)
SIMT_ATOMIC(atomicAnd, old & value)
SIMT_ATOMIC(atomicExch, value)
#undef SIMT_ATOMIC

template <class T>
inline T atomicCAS(T* address, typename simt::Converted<T>::Type expected, typename simt::Converted<T>::Type value) {
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

// Stands in for the GPU's global timer.
extern "C" __attribute__((visibility("default"))) int clock_gettime(int clock, long (&seconds_and_nanoseconds)[2]);
inline long long host_nanoseconds() {
  constexpr int MONOTONIC = 1;
  long now[2];
  clock_gettime(MONOTONIC, now);
  return now[0] * 1000000000LL + now[1];
}
