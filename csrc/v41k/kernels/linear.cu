// Dense products for many tokens. The grid is (tiles of weight rows, tiles of tokens, parts): part z multiplies its own
// slice of x by its own `part_rows` rows. Results go to `out` or to `half_out`, whichever is given.
// One build for each weight format.
// And one for the drafter's MXFP8.
#include "tile_product.cuh"

template <class T>
DEVICE void linear_gemm(const TileInput& input, int tokens, const uint8_t* weight, int part_rows, int columns,
                        const uint32_t* codebook, float* out, half* half_out, int row_tile) {
  __shared__ typename T::Shared shared;
  const int first_token = blockIdx.y * T::TOKENS, rows = part_rows * gridDim.z;
  const int row_in_part = row_tile * GEMM_ROWS, first_row = blockIdx.z * part_rows + row_in_part;
  if (threadIdx.x < T::TOKENS) {
    const int token = min(first_token + static_cast<int>(threadIdx.x), tokens - 1);
    shared.x_starts[threadIdx.x] = (token * gridDim.z + blockIdx.z) * input.inputs;
  }

  const TileWeights weights{{weight, rows * (columns / GROUP)}, stage_codebook<FORMAT, T::THREADS>(codebook),
                            columns / GROUP, first_row, part_rows - row_in_part, 0};
  const TileOutput output{out, half_out, static_cast<int64_t>(first_token) * rows + first_row, rows, 0.0f};
  multiply_tile<T, FORMAT, sizeof(FORMAT::Raw) <= 64>(shared, input, min(T::TOKENS, tokens - first_token), weights,
                                                      output);
}

KERNEL(linear_gemm_large, LARGE_THREADS, GEMM_BLOCKS)(
    const half* x, int tokens, int first_input, int inputs, const uint8_t* weight,
    int part_rows, int columns, const uint32_t* __restrict__ codebook, float* out, half* half_out) {
  linear_gemm<LargeTile>({x, first_input, inputs}, tokens, weight, part_rows, columns, codebook, out, half_out,
                         blockIdx.x);
}

// Smaller tiles give twice the blocks, for a product that would leave multiprocessors idle. The bits are the same.
// A `second` matrix, if there is one, takes the same x in further tiles of weight rows, and then there is one part.
KERNEL(linear_gemm_small, SMALL_THREADS, GEMM_BLOCKS)(
    const half* x, int tokens, int first_input, int inputs, const uint8_t* weight, int part_rows, int columns,
    const uint32_t* __restrict__ codebook, float* out, half* half_out, const uint8_t* second, int second_rows,
    float* second_out) {
  int row_tile = blockIdx.x;
  if (const int first_tiles = ceil_div(part_rows, GEMM_ROWS); row_tile >= first_tiles) {
    row_tile -= first_tiles, weight = second, part_rows = second_rows, out = second_out;
  }
  linear_gemm<SmallTile>({x, first_input, inputs}, tokens, weight, part_rows, columns, codebook, out, half_out,
                         row_tile);
}
