// Rows of a quantised table: the token embedding, and a pass's Engram rows. A thread decodes one group.
// One build for each weight format.
#include "formats.cuh"

constexpr int THREADS = 128;

KERNEL(dequantize, THREADS, 1)(const uint8_t* __restrict__ table, int groups, const uint32_t* __restrict__ codebook,
                               half* out) {
  const int group = blockIdx.x * THREADS + threadIdx.x;
  if (group >= groups) return;
  store_halves<FORMAT>(FORMAT::load({table, groups}, group), group, codebook,
                       out + static_cast<int64_t>(group) * GROUP);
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
