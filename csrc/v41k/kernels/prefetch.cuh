// Lets a launch that waits on latency, and so leaves DRAM idle, bring a later launch's weights into L2.
#pragma once

#include "common.cuh"

constexpr int PREFETCH_STRIDE = 64;  // the bytes that L2 reads from DRAM at once

// The part of one of `blocks` blocks that do nothing else.
DEVICE void prefetch_share(const uint8_t* data, int bytes, int block, int blocks) {
  const int stride = blocks * blockDim.x * PREFETCH_STRIDE;
#pragma unroll 1
  for (int at = (block * blockDim.x + threadIdx.x) * PREFETCH_STRIDE; at < bytes; at += stride) {
    prefetch_to_l2(data + at);
  }
}
