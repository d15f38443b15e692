// Rows of a quantised table: the token embedding, a pass's Engram rows, and weights for cuBLAS.
// One build for each weight format.
#include "formats.cuh"

constexpr int THREADS = 128;

// Decodes `count` of the table's `groups`, from `first` on. They pass through shared memory, so that neighbouring
// threads write neighbouring bytes.
KERNEL(dequantize, THREADS, 1)(const uint8_t* __restrict__ table, int groups, int first, int count,
                               const uint32_t* __restrict__ codebook, half* out) {
  constexpr int STRIDE = GROUP + VECTOR, VECTORS = GROUP / VECTOR;
  __shared__ alignas(16) half decoded[THREADS * STRIDE];
  const int start = blockIdx.x * THREADS, group = first + min(start + static_cast<int>(threadIdx.x), count - 1);
  store_halves<FORMAT>(FORMAT::load({table, groups}, group), group, codebook, decoded + threadIdx.x * STRIDE);
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < VECTORS; ++turn) {
    const int own = (turn * THREADS + threadIdx.x) / VECTORS, column = threadIdx.x % VECTORS * VECTOR;
    if (start + own >= count) break;
    const uint4 vector = load_vector(decoded + own * STRIDE + column);
    store_vector(out + static_cast<int64_t>(start + own) * GROUP + column, vector);
  }
}

// A block for each token.
KERNEL(embed, THREADS, 1)(const uint8_t* __restrict__ table, int rows, int columns,
                          const uint32_t* __restrict__ codebook, const int* __restrict__ tokens, int first_token,
                          float* out) {
  const int row = tokens[blockIdx.x] - first_token, groups = columns / GROUP;
  float4* out_row = reinterpret_cast<float4*>(out + static_cast<int64_t>(blockIdx.x) * columns);
  for (int group = threadIdx.x; group < groups; group += THREADS) {
    float v[GROUP] = {};
    if (row >= 0 && row < rows) {
      to_floats<FORMAT>(FORMAT::load({table, rows * groups}, row * groups + group), group, codebook, v);
    }
#pragma unroll
    for (int i = 0; i < GROUP; i += 4)
      out_row[(group * GROUP + i) / 4] = make_float4(v[i], v[i + 1], v[i + 2], v[i + 3]);
  }
}
