// The routed experts of a prefill: each expert multiplies the rows of the picks that chose it.
// The grid is (tiles of weight rows, blocks that share an expert's picks, experts).
// One build for each weight format.
#include "tile_product.cuh"

template <class T>
DEVICE void expert_gemm(const half* x, int picks_per_row, const int* order, const int* starts, const uint8_t* arena,
                        const int64_t* slots, int64_t offset, int rows, int columns, const uint32_t* codebook,
                        float* out) {
  __shared__ typename T::Shared shared;
  const int expert = blockIdx.z, first_row = blockIdx.x * T::ROWS;
  const int start = starts[expert] + blockIdx.y * T::TOKENS, stop = starts[expert + 1];
  if (start >= stop) return;

  const TileInput input{x, columns, 0, columns};
  const TileWeights weights{{arena + slots[expert] + offset, rows * (columns / GROUP)},
                            stage_codebook<FORMAT, THREADS>(codebook), columns / GROUP, first_row, rows - first_row};
  for (int first = start; first < stop; first += gridDim.y * T::TOKENS) {
    const int tokens = min(T::TOKENS, stop - first);
    if (threadIdx.x < tokens) {
      const int pick = order[first + threadIdx.x];
      shared.x_rows[threadIdx.x] = pick / picks_per_row;
      shared.out_rows[threadIdx.x] = pick;
    }
    multiply_tile<T, FORMAT>(shared, input, tokens, weights, [&](int pick, int row, float sum) {
      out[static_cast<int64_t>(pick) * rows + first_row + row] = sum;
    });
  }
}

// `order` lists the picks by expert, those of expert e from starts[e] on. Pick i reads row i / picks_per_row of x.
KERNEL(expert_gemm_small, THREADS, 2)(const half* __restrict__ x, int picks_per_row, const int* __restrict__ order,
                                      const int* __restrict__ starts, const uint8_t* __restrict__ arena,
                                      const int64_t* __restrict__ slots, int64_t offset, int rows, int columns,
                                      const uint32_t* __restrict__ codebook, float* out) {
  expert_gemm<SmallTile>(x, picks_per_row, order, starts, arena, slots, offset, rows, columns, codebook, out);
}

KERNEL(expert_gemm_large, THREADS, 1)(const half* __restrict__ x, int picks_per_row, const int* __restrict__ order,
                                      const int* __restrict__ starts, const uint8_t* __restrict__ arena,
                                      const int64_t* __restrict__ slots, int64_t offset, int rows, int columns,
                                      const uint32_t* __restrict__ codebook, float* out) {
  expert_gemm<LargeTile>(x, picks_per_row, order, starts, arena, slots, offset, rows, columns, codebook, out);
}
