// What every kernel file includes first: CUDA's two headers, the integer types and KERNEL.
#pragma once

#include <cuda_fp16.h>
#include <mma.h>

// NVRTC has no <stdint.h>. The 64-bit types are `long long` because CUDA's atomics take no `long`.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

// The build defines KERNEL_SUFFIX: empty, or `_q8_0` and so on in a file built once for each weight format.
// It takes two steps to paste a macro's value rather than its name.
#define KERNEL_PASTE(name, suffix) v41k_##name##suffix
#define KERNEL_SYMBOL(name, suffix) KERNEL_PASTE(name, suffix)

// Starts a kernel, at the start of a line; its parameter list follows. v41.ops.toolchain.sources reads both.
#define KERNEL(name, threads, min_blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, min_blocks_per_sm) KERNEL_SYMBOL(name, KERNEL_SUFFIX)
