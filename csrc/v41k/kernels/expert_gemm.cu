// The routed experts of a prefill, a tile of them at a time: each multiplies the rows of the picks that chose it.
// An expert's picks are cut into runs that fill a block, so a popular expert gets as many blocks as it needs.
//
// `sorted_ids` lists the picks by expert, and `starts` and `slots` begin at the tile's first expert. The output has a
// row for each of the tile's picks, in that order. For `down`, so has x, and the sums go to `out`. For `gate` stacked
// on `up`, x has a row for each token of `k` picks, and SwiGLU's results go to `hidden`.
// One build for each weight format.
#include "medium_product.cuh"
#include "quantized_product.cuh"
#include "tile_product.cuh"

constexpr int FEW_PICKS = 7;  // of a run: as many rows as fit in shared memory beside the largest codebook
constexpr int UP_LANES = 16;
constexpr int DOWN_LANES = 8;  // fewer, as the rows of `down` are shorter
constexpr int SHARING = 2;     // with several picks, shared memory is busier than the loads of weights
constexpr int FEW_BLOCKS = sizeof(FORMAT::Raw) <= 20 ? 2 : 1;
constexpr int MEDIUM_THREADS = 256;
constexpr int MEDIUM_ROWS = 64;
constexpr int MEDIUM_DEPTH = 128;
constexpr int MEDIUM_WARP_ROWS = 32;
constexpr int MEDIUM_BLOCKS = LEAN<FORMAT> ? 2 : 1;
constexpr bool LOADS_AHEAD = sizeof(FORMAT::Raw) <= 48;

struct Run {
  int expert, first, count;  // none if `count` is 0
};

// A launch multiplies the experts that have more than `above` picks, and at most `most`.
struct Popularity {
  int above, most;
};

constexpr int ANY_PICKS = 0x7fffffff;

// Finds run `number`, counting through the launch's experts. Those of up to SHORT picks are counted last, so that a
// launch ends with its quickest blocks, or else not at all. The whole warp calls this.
template <int LENGTH, int SHORT>
DEVICE Run find_run(const int* starts, int experts, Popularity taken, int number, bool with_short = false) {
  for (int last = 0; last <= with_short; ++last) {
    for (int base = 0; base < experts; base += WARP) {
      const int expert = min(base + lane_id(), experts);
      const int start = starts[expert], stop = starts[min(expert + 1, experts)];
      const int picks = stop - start > taken.above && stop - start <= taken.most ? stop - start : 0;
      const int long_runs = ceil_div(picks - SHORT, LENGTH);
      const int own = last ? ceil_div(picks, LENGTH) - long_runs : long_runs, through = lanes_running_sum(own);
      if (const uint32_t lanes = __ballot_sync(ALL_LANES, number < through)) {
        const int lane = __ffs(lanes) - 1, first = start + (last ? long_runs : number - (through - own)) * LENGTH;
        const int count = min(LENGTH, stop - first);
        return {base + lane, __shfl_sync(ALL_LANES, first, lane), __shfl_sync(ALL_LANES, count, lane)};
      }
      number -= __shfl_sync(ALL_LANES, through, WARP - 1);
    }
  }
  return {};
}

// Where a tile of an expert's weight rows lies, and where its results for a run go.
struct RunTile {
  TileWeights weights;
  TileOutput output;
};

template <int ROWS, int THREADS>
DEVICE RunTile run_tile(const ExpertMatrix& matrix, int tile, int64_t out_row, float limit, half* hidden, float* out) {
  const int width = hidden ? matrix.rows / 2 : matrix.rows, first_row = tile * (hidden ? ROWS / 2 : ROWS);
  const int groups = matrix.columns / GROUP;
  return {{{matrix.data, matrix.rows * groups}, stage_codebook<FORMAT, THREADS>(matrix.codebook), groups, first_row,
           width - first_row, hidden ? width : 0},
          {out, hidden, out_row * width + first_row, width, limit}};
}

// The grid is (tiles of weight rows, at least all the runs). Unless `with_short`, it leaves the runs of up to
// MEDIUM_TOKENS picks to `expert_gemm_medium`. It leaves experts with up to `few_picks` to the dp4a kernels.
KERNEL(expert_gemm_large, LARGE_THREADS, GEMM_BLOCKS)(
    const half* x, int k, int first_input, int inputs, const int* __restrict__ sorted_ids,
    const int* __restrict__ starts, int experts, const uint8_t* arena, const int64_t* __restrict__ slots,
    int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook, float limit, half* hidden,
    float* out, bool with_short, int few_picks) {
  using T = LargeTile;
  __shared__ T::Shared shared;
  const Run run = find_run<T::TOKENS, MEDIUM_TOKENS>(starts, experts, {few_picks, ANY_PICKS}, blockIdx.y, with_short);
  if (run.count == 0) return;
  if (threadIdx.x < T::TOKENS) {
    const int sorted = run.first + min(static_cast<int>(threadIdx.x), run.count - 1);
    shared.x_starts[threadIdx.x] = (hidden ? sorted_ids[sorted] / k : sorted - starts[0]) * inputs;
  }
  const RunTile tile = run_tile<GEMM_ROWS, T::THREADS>({arena + slots[run.expert] + offset, rows, columns, codebook},
                                                       blockIdx.x, run.first - starts[0], limit, hidden, out);
  multiply_tile<T, FORMAT, LOADS_AHEAD>(shared, {x, first_input, inputs}, run.count, tile.weights, tile.output);
}

// For an expert's last run of the large tile, if it is short. The grid is (tiles of weight rows, experts).
KERNEL(expert_gemm_medium, MEDIUM_THREADS, MEDIUM_BLOCKS)(
    const half* x, int k, int first_input, int inputs, const int* __restrict__ sorted_ids,
    const int* __restrict__ starts, const uint8_t* arena, const int64_t* __restrict__ slots, int64_t offset, int rows,
    int columns, const uint32_t* __restrict__ codebook, float limit, half* hidden, float* out) {
  __shared__ MediumTile<MEDIUM_THREADS, MEDIUM_ROWS, MEDIUM_DEPTH, MEDIUM_WARP_ROWS> shared;
  const int stop = starts[blockIdx.y + 1], count = uniform((stop - starts[blockIdx.y]) % LARGE_TOKENS);
  if (count == 0 || count > MEDIUM_TOKENS) return;
  const int first = stop - count, out_row = first - starts[0];
  const RunTile tile = run_tile<MEDIUM_ROWS, MEDIUM_THREADS>(
      {arena + slots[blockIdx.y] + offset, rows, columns, codebook}, blockIdx.x, out_row, limit, hidden, out);
  const auto x_start = [&](int pick) { return (hidden ? sorted_ids[first + pick] / k : out_row + pick) * inputs; };
  shared.multiply<FORMAT, LOADS_AHEAD>({x, first_input, inputs}, count, x_start, tile.weights, tile.output);
}

// For the experts with up to `few_picks`. The blocks, however many, share out `items`: at least every run's tiles of
// weight rows. `x_row` gives the row of x for a place in the sorted order, and `matrix` lies at the arena's start.
template <int LANES, class XRow, class Output>
DEVICE void multiply_few(int items, int few_picks, const Activations& activations, XRow x_row, const int* starts,
                         int experts, const int64_t* slots, const ExpertMatrix& matrix, const Output& output) {
  using T = QuantizedTile<LANES, FEW_PICKS, LEAN<FORMAT> ? LANE_ROWS : 2, SHARING>;
  __shared__ QuantizedRow x[FEW_PICKS];
  const int tiles = ceil_div(matrix.rows, T::ROWS);
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Run run = find_run<FEW_PICKS, 0>(starts, experts, {0, few_picks}, item / tiles);
    if (run.count == 0) return;
    const int sorted = run.first + min(lane_id(), run.count - 1);
    ExpertMatrix own = matrix;
    own.data += slots[run.expert];
    T::template multiply<FORMAT>(x, activations, {run.count, x_row(sorted), sorted - starts[0]}, own, item % tiles,
                                 output);
    __syncthreads();
  }
}

KERNEL(expert_gemm_few_up, QUANTIZED_THREADS, FEW_BLOCKS)(
    const half* __restrict__ x, const int8_t* __restrict__ x_codes, const float* __restrict__ x_scales, int k,
    const int* __restrict__ sorted_ids, const int* __restrict__ starts, int experts, const uint8_t* __restrict__ arena,
    const int64_t* __restrict__ slots, int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook,
    int items, int few_picks, float limit, half* hidden) {
  multiply_few<UP_LANES>(
      items, few_picks, {{x, 0, columns}, x_codes, x_scales}, [&](int sorted) { return sorted_ids[sorted] / k; },
      starts, experts, slots, {arena + offset, rows, columns, codebook}, GatedOutput{hidden, limit});
}

KERNEL(expert_gemm_few_down, QUANTIZED_THREADS, FEW_BLOCKS)(
    const half* __restrict__ x, const int8_t* __restrict__ x_codes, const float* __restrict__ x_scales,
    int first_input, int inputs, const int* __restrict__ starts, int experts, const uint8_t* __restrict__ arena,
    const int64_t* __restrict__ slots, int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook,
    int items, int few_picks, float* out) {
  multiply_few<DOWN_LANES>(
      items, few_picks, {{x, first_input, inputs}, x_codes, x_scales}, [&](int sorted) { return sorted - starts[0]; },
      starts, experts, slots, {arena + offset, rows, columns, codebook}, PlainOutput{out});
}
