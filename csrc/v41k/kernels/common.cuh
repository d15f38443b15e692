// Reductions and small helpers. Every reduction adds in a fixed order, so results do not vary between runs.
#pragma once

#include "prelude.cuh"

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr int FRAGMENT = 16;     // wmma multiplies 16 x 16 x 16
constexpr int VECTOR = 8;        // halves in a 16-byte access
constexpr int SEQUENCE_ROWS = 6;   // as in v41.ops.operands
constexpr int STREAMS = 4;
constexpr uint32_t ALL_LANES = 0xffffffffu;

namespace wmma = nvcuda::wmma;

// A fragment's element order differs between Volta and later cards. So elements are only ever combined with the same
// element of another fragment of the same type; anything that needs a row or a column goes through shared memory.
using LeftFragment = wmma::fragment<wmma::matrix_a, FRAGMENT, FRAGMENT, FRAGMENT, half, wmma::row_major>;
using RightFragment = wmma::fragment<wmma::matrix_b, FRAGMENT, FRAGMENT, FRAGMENT, half, wmma::row_major>;
using TransposedFragment = wmma::fragment<wmma::matrix_b, FRAGMENT, FRAGMENT, FRAGMENT, half, wmma::col_major>;
using SumFragment = wmma::fragment<wmma::accumulator, FRAGMENT, FRAGMENT, FRAGMENT, float>;

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float sigmoid(float v) { return 1.0f / (1.0f + expf(-v)); }

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return *reinterpret_cast<const To*>(&from);
}

DEVICE uint4 load_vector(const half* from) { return *reinterpret_cast<const uint4*>(from); }
DEVICE void store_vector(half* to, uint4 value) { *reinterpret_cast<uint4*>(to) = value; }
DEVICE uint4 zero_vector() { return make_uint4(0, 0, 0, 0); }

// __byte_perm without the instruction that it spends on masking its selectors. One above 7 gives its byte's sign.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
#else
  const uint32_t bytes = __byte_perm(low, high, selectors);
  const uint32_t signs = (bytes >> 7 & 0x01010101u) * 0xff, wanted = __byte_perm(0xff00, 0, selectors >> 3 & 0x1111);
  return (signs & wanted) | (bytes & ~wanted);
#endif
}

DEVICE void prefetch_to_l2(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
#endif
}

// These reduce over aligned runs of `lanes` lanes. The whole warp must call them.
DEVICE float lanes_sum(float v, int lanes = WARP) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) v += __shfl_xor_sync(ALL_LANES, v, distance);
  return v;
}

DEVICE float lanes_max(float v, int lanes = WARP) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, distance));
  return v;
}

DEVICE int lanes_running_sum(int v) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, v, distance);
    if (lane_id() >= distance) v += earlier;
  }
  return v;
}

template <int THREADS>
DEVICE float block_sum(float v) {
  __shared__ float warp_sums[THREADS / WARP];
  v = lanes_sum(v);
  __syncthreads();  // an earlier call may still be reading
  if (lane_id() == 0) warp_sums[warp_id()] = v;
  __syncthreads();
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP; ++warp) total += warp_sums[warp];
  return total;
}

DEVICE float rms(float sum_of_squares, int count, float eps) { return sqrtf(sum_of_squares / count + eps); }

// An integer that orders as `score` does, with -0 equal to +0. It is never 0, which is left to mean "no score".
DEVICE uint32_t ordered_key(float score) {
  const uint32_t bits = score == 0.0f ? 0u : __float_as_uint(score);
  const uint32_t key = bits >> 31 ? ~bits : bits | 0x80000000u;
  return key == 0 ? 1u : key;
}
