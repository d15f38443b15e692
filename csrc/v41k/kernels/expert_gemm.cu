// The routed experts of a prefill, a tile of them at a time: each multiplies the rows of the picks that chose it.
// An expert's picks are cut into runs that fill a block's tokens, so a popular expert gets as many blocks as it needs.
//
// `sorted_ids` lists the picks by expert, and `starts` and `slots` begin at the tile's first expert. `out` has a row
// for each of the tile's picks, in that order. So has x, unless `k` is given: then it has a row for each token.
// One build for each weight format.
#include "thin_product.cuh"
#include "tile_product.cuh"

constexpr int THIN_TOKENS = 32;
constexpr int THIN_BLOCKS = sizeof(FORMAT::Raw) <= 20 ? 2 : 1;
constexpr int THIN_MEAN_PICKS = 24;  // the most mean picks per expert; above it, the large tile is faster

struct Run {
  int expert, first, count;  // none if `count` is 0
};

// Finds run `number`, counting through the runs of all experts. The whole warp calls this.
DEVICE Run find_run(const int* starts, int experts, int length, int number) {
  for (int base = 0; base < experts; base += WARP) {
    const int expert = min(base + lane_id(), experts), start = starts[expert], stop = starts[min(expert + 1, experts)];
    const int own = ceil_div(stop - start, length), through = lanes_running_sum(own);
    if (const uint32_t lanes = __ballot_sync(ALL_LANES, number < through)) {
      const int lane = __ffs(lanes) - 1, first = start + (number - (through - own)) * length;
      const int count = min(length, stop - first);
      return {base + lane, __shfl_sync(ALL_LANES, first, lane), __shfl_sync(ALL_LANES, count, lane)};
    }
    number -= __shfl_sync(ALL_LANES, through, WARP - 1);
  }
  return {};
}

// The grid is (tiles of weight rows, at least all the runs).
KERNEL(expert_gemm_large, THREADS, GEMM_BLOCKS)(
    const half* __restrict__ x, int k, int first_input, int inputs, const int* __restrict__ sorted_ids,
    const int* __restrict__ starts, int experts, const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots,
    int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook, float* out) {
  using T = LargeTile;
  __shared__ T::Shared shared;
  const Run run = find_run(starts, experts, T::TOKENS, blockIdx.y);
  if (run.count == 0) return;
  if (threadIdx.x < T::TOKENS) {
    const int sorted = run.first + min(static_cast<int>(threadIdx.x), run.count - 1);
    shared.out_rows[threadIdx.x] = sorted - starts[0];
    shared.x_starts[threadIdx.x] = (k ? sorted_ids[sorted] / k : sorted - starts[0]) * inputs;
  }
  const int first_row = blockIdx.x * T::ROWS;
  const TileWeights weights{{arena + slots[run.expert] + offset, rows * (columns / GROUP)},
                            stage_codebook<FORMAT, THREADS>(codebook), columns / GROUP, first_row, rows - first_row};
  const auto store = [&](int out_row, int row, float sum) {
    out[static_cast<int64_t>(out_row) * rows + first_row + row] = sum;
  };
  multiply_tile<T, FORMAT>(shared, {x, first_input, inputs}, run.count, weights, store);
}

// For experts with few picks each. The blocks, however many, share out every run's tiles of weight rows.
KERNEL(expert_gemm_thin, THIN_THREADS, THIN_BLOCKS)(
    const half* __restrict__ x, int k, int first_input, int inputs, const int* __restrict__ sorted_ids,
    const int* __restrict__ starts, int experts, const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots,
    int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook, float* out) {
  __shared__ ThinTile<THIN_TOKENS> tile;
  codebook = stage_codebook<FORMAT, THIN_THREADS>(codebook);
  const int row_tiles = ceil_div(rows, THIN_ROWS);
  for (int item = blockIdx.x;; item += gridDim.x) {
    const Run run = find_run(starts, experts, THIN_TOKENS, item / row_tiles);
    if (run.count == 0) return;
    const int first_row = item % row_tiles * THIN_ROWS, first_out = run.first - starts[0];
    const auto x_start = [&](int pick) { return (k ? sorted_ids[run.first + pick] / k : first_out + pick) * inputs; };
    const int stop_row = min(first_row + THIN_ROWS, rows), own_row = min(first_row + thin_row(), rows - 1);
    const WeightRow own = weight_row(arena + slots[run.expert] + offset, rows, columns, own_row);
    prefetch_groups<FORMAT, THIN_THREADS>(own.planes, first_row * own.groups, stop_row * own.groups);
    with_count<THIN_TOKENS / FRAGMENT_TOKENS>(ceil_div(run.count, FRAGMENT_TOKENS), [&](auto fragments) {
      tile.multiply<FORMAT, 1, decltype(fragments)::value>({x, first_input, inputs}, run.count, x_start, own, 0,
                                                           ceil_div(columns, THIN_DEPTH), codebook);
    });
    const int row = first_row + lane_id();
    for (int pick = warp_id(); pick < run.count && row < rows; pick += THIN_WARPS) {
      out[static_cast<int64_t>(first_out + pick) * rows + row] = tile.sum(pick, lane_id());
    }
  }
}
