// Wall-clock time, by which a kernel gives up waiting for the host or for another GPU.
#pragma once

#include "common.cuh"

DEVICE int64_t nanoseconds() {
#ifdef __CUDA_ARCH__
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return host_nanoseconds();
#endif
}
