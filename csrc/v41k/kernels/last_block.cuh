// Lets the last block to finish do what would otherwise take a second launch. No block waits for another.
#pragma once

#include "common.cuh"

// True in the last of `blocks` blocks to call it, which then sees what the others wrote before they did. The whole
// block calls it. `counter` is 0 before the launch and after it, so a graph's replays and other kernels can share it.
DEVICE bool arrives_last(int* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // after the barrier, it covers the whole block's writes
    last = atomicAdd(counter, 1) == blocks - 1;
    if (last) {
      __threadfence();
      *counter = 0;
    }
  }
  return __syncthreads_or(last);
}

// Reads what another block of this launch wrote: from L2, as L1 is not coherent.
template <class T>
DEVICE T load_fresh(const T* from) {
#ifdef __CUDA_ARCH__
  return __ldcg(from);
#else
  return *from;
#endif
}
