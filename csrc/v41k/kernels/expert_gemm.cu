// The routed experts of a prefill, a tile of them at a time: each multiplies the rows of the picks that chose it.
// The grid is (tiles of weight rows, blocks that share an expert's picks, the tile's experts).
// One build for each weight format.
#include "tile_product.cuh"

// `order` lists the picks by expert, and `starts` and `slots` begin at the tile's first expert. `out` has a row for each
// of the tile's picks, in that order. So has x, unless `k` is given: then it has a row for each token.
template <class T>
DEVICE void expert_gemm(const half* x, int k, int first_input, int inputs, const int* order, const int* starts,
                        const uint8_t* arena, const int64_t* slots, int64_t offset, int rows, int columns,
                        const uint32_t* codebook, float* out) {
  __shared__ typename T::Shared shared;
  const int expert = blockIdx.z, first_row = blockIdx.x * T::ROWS;
  const int start = starts[expert] + blockIdx.y * T::TOKENS, stop = starts[expert + 1];
  if (start >= stop) return;

  const TileInput input{x, inputs, first_input, inputs};
  const TileWeights weights{{arena + slots[expert] + offset, rows * (columns / GROUP)},
                            stage_codebook<FORMAT, THREADS>(codebook), columns / GROUP, first_row, rows - first_row};
  for (int first = start; first < stop; first += gridDim.y * T::TOKENS) {
    const int tokens = min(T::TOKENS, stop - first);
    if (threadIdx.x < tokens) {
      const int place = first + threadIdx.x;
      shared.out_rows[threadIdx.x] = place - starts[0];
      shared.x_rows[threadIdx.x] = k ? order[place] / k : place - starts[0];
    }
    multiply_tile<T, FORMAT>(shared, input, tokens, weights, [&](int out_row, int row, float sum) {
      out[static_cast<int64_t>(out_row) * rows + first_row + row] = sum;
    });
  }
}

KERNEL(expert_gemm_small, THREADS, 2)(const half* __restrict__ x, int k, int first_input, int inputs,
                                      const int* __restrict__ order, const int* __restrict__ starts,
                                      const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots,
                                      int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook,
                                      float* out) {
  expert_gemm<SmallTile>(x, k, first_input, inputs, order, starts, arena, slots, offset, rows, columns, codebook, out);
}

KERNEL(expert_gemm_large, THREADS, 1)(const half* __restrict__ x, int k, int first_input, int inputs,
                                      const int* __restrict__ order, const int* __restrict__ starts,
                                      const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots,
                                      int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook,
                                      float* out) {
  expert_gemm<LargeTile>(x, k, first_input, inputs, order, starts, arena, slots, offset, rows, columns, codebook, out);
}
