// Lets the last block to finish do what would otherwise take a second launch. No block waits for another.
#pragma once

#include "common.cuh"

// Counts a block, and returns how many came before it. The last of `blocks` wraps the counter round to 0. It releases
// and acquires, which takes one fence where __threadfence on both sides would take two stronger ones.
DEVICE int count_arrival(int* counter, int blocks) {
  int earlier;
#ifdef __CUDA_ARCH__
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(__cvta_generic_to_global(counter)), "r"(blocks - 1)
               : "memory");
#else
  earlier = *counter;  // the shim runs blocks in turn
  *counter = earlier >= blocks - 1 ? 0 : earlier + 1;
#endif
  return earlier;
}

// True in the last of `blocks` blocks to call it, which then sees what the others wrote before they did. The whole
// block calls it. `counter` is 0 before the launch and after it, so a graph's replays and other kernels can share it.
DEVICE bool arrives_last(int* counter, int blocks) {
  __syncthreads();  // so that one thread's release covers the whole block's writes
  return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, blocks) == blocks - 1);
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
