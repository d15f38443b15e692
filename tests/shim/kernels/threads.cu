// Indices, barriers, warp collectives and atomics, each with a switch that plants a mistake.
constexpr int THREADS = 96;
constexpr unsigned ALL = 0xffffffffu;

KERNEL(count_visits, 40, 1)(int* visits) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  visits[block * blockDim.x + threadIdx.x] += 1;
}

KERNEL(echo, 1, 1)(bool flag, int small, int64_t large, float real, const void* absent, int64_t* out, float* real_out) {
  out[0] = flag, out[1] = small, out[2] = large, out[3] = absent == nullptr;
  *real_out = real;
}

template <class T>
__device__ T* staging() {
  __shared__ alignas(32) T values[THREADS];
  return values;
}

// Rotates each warp or block by `shift`, twice, through shared memory. Omits the barrier numbered `omit`.
KERNEL(rotate_twice, THREADS, 1)(float* x, int shift, bool warp_only, int omit) {
  float* shared = staging<float>();
  float value = x[blockIdx.x * THREADS + threadIdx.x];
  int other = (threadIdx.x + shift) % (warp_only ? 32 : THREADS) + (warp_only ? threadIdx.x / 32 * 32 : 0);
  for (int barrier = 0; barrier < 4; ++barrier) {
    if (barrier % 2 == 0) shared[threadIdx.x] = value;
    else value = shared[other];
    if (barrier == omit) continue;
    if (warp_only) __syncwarp();
    else __syncthreads();
  }
  x[blockIdx.x * THREADS + threadIdx.x] = value;
}

KERNEL(read_before_write, THREADS, 1)(float* out) {
  __shared__ union { half narrow[2 * THREADS]; float wide[THREADS]; } local;
  float* mine = out + 2 * (blockIdx.x * THREADS + threadIdx.x);
  mine[0] = staging<float>()[threadIdx.x];
  mine[1] = __half2float(local.narrow[2 * threadIdx.x]);
  staging<float>()[threadIdx.x] = local.wide[threadIdx.x] = 1.0f;
}

KERNEL(collectives, 32, 1)(int* out, int width) {
  int lane = threadIdx.x;
  out[0 * 32 + lane] = __shfl_sync(ALL, lane, 11, width);
  out[1 * 32 + lane] = __shfl_xor_sync(ALL, lane, 5, width);
  out[2 * 32 + lane] = __shfl_up_sync(ALL, int64_t(lane) << 40, 3, width) >> 40;
  out[3 * 32 + lane] = __shfl_down_sync(ALL, float(lane), 3, width);
  out[4 * 32 + lane] = __ballot_sync(ALL, lane < width / 2);
  out[5 * 32 + lane] = __any_sync(ALL, lane == width);
  out[6 * 32 + lane] = __popc(__match_any_sync(ALL, lane / width));
  if (lane < 16) out[7 * 32 + lane] = __shfl_sync(0x0000ffffu, lane, 2);
  else out[7 * 32 + lane] = __shfl_sync(0xffff0000u, lane, 18);
}

KERNEL(leave_early, THREADS, 1)(int* out, int stay) {
  if (threadIdx.x >= stay) return;
  out[threadIdx.x] = __syncthreads_count(threadIdx.x % 2);
  out[THREADS + threadIdx.x] = __syncthreads_or(threadIdx.x == 7) + 2 * __syncthreads_or(0);
  out[2 * THREADS + threadIdx.x] = __shfl_down_sync(ALL, threadIdx.x, 1);
}

KERNEL(atomics, THREADS, 1)(int* out, float* sum) {
  int id = blockIdx.x * THREADS + threadIdx.x;
  atomicAdd(sum, 0.5f);
  atomicMax(out, id);
  atomicMin(out + 1, -id);
  atomicOr(out + 2, 1 << id % 5);
  atomicAdd(out + 3, atomicCAS(out + 4, 0, 1) == 0);
  atomicAdd(out + 5, atomicExch(out + 6, 1));
}

KERNEL(split_barrier, THREADS, 1)() {
  if (threadIdx.x < 32) __syncthreads();
  else __syncthreads();
}

KERNEL(partial_shuffle, THREADS, 1)(int* out) {
  if (threadIdx.x % 2) *out = __shfl_xor_sync(ALL, 1, 2);
  __syncthreads();
}

KERNEL(mask_without_caller, 32, 1)() { __syncwarp(0xffffu); }

KERNEL(load_at, 1, 1)(const uint8_t* bytes, int vector_offset, int word_offset, uint32_t* out) {
  uint4 vector = *reinterpret_cast<const uint4*>(bytes + vector_offset);
  *out = vector.w + __ldg(reinterpret_cast<const uint32_t*>(bytes + word_offset));
}

KERNEL(divide_at, 1, 1)(int* out, int index, int divisor) {
  __shared__ int table[4];
  table[index] = 12;
  *out = table[index] / divisor;
}
