// Dense products for a few tokens. The three kernels differ in what suits the card, and give the same bits.
//
// The grid is (tiles of weight rows, tiles of tokens x segments, parts). Part z multiplies its own slice of x by its
// own `part_rows` rows. Tiles past those of `weight` are of a `second` matrix, which takes the same x. A matrix with
// too few rows to fill a card is cut into segments of its depth, and a tile's last block adds up their `partial_sums`.
// One build for each weight format.
// And one for the drafter's MXFP8.
#include "last_block.cuh"
#include "thin_product.cuh"

constexpr int WIDE_TOKENS = 32;
constexpr int UNCUT_ROWS = 4096;  // a matrix with this many rows or more is not cut into segments
constexpr int SUM_BATCH = 10;     // segments whose sums take one trip to memory: all those of the released model's x

// The prefetch depth and the blocks on a multiprocessor are as high as sm_70's registers allow.
constexpr bool COMPACT = sizeof(FORMAT::Raw) <= 48;
constexpr int DEEP_AHEAD = COMPACT ? 4 : sizeof(FORMAT::Raw) <= 64 ? 2 : 1;
constexpr int MANY_BLOCKS = COMPACT ? 4 : 1;
constexpr int FEW_BLOCKS = sizeof(FORMAT::Raw) <= 64 ? 2 : 1;

// Results go to `out` or to `half_out`, whichever is given.
struct Product {
  TileInput input;
  int tokens;
  const uint8_t* weight;
  int part_rows, columns;
  const uint32_t* codebook;
  float* out;
  half* half_out;
  const uint8_t* second;
  int second_rows;
  float* second_out;
  int segments, segment_steps;
  float* partial_sums;
  int* arrivals;
};

template <int TOKENS, int AHEAD>
DEVICE void linear_gemv(Product p) {
  __shared__ ThinTile<TOKENS> tile;
  int row_in_part = blockIdx.x * THIN_ROWS;
  if (row_in_part >= p.part_rows) {
    row_in_part -= ceil_div(p.part_rows, THIN_ROWS) * THIN_ROWS;
    p.weight = p.second, p.part_rows = p.second_rows, p.out = p.second_out;
  }
  const int rows = p.part_rows * gridDim.z, first_row = blockIdx.z * p.part_rows + row_in_part;
  const int own_rows = p.part_rows - row_in_part, steps = ceil_div(p.columns, THIN_DEPTH);
  const bool cut = p.segments > 1;  // only with tiles of one fragment
  const int token_tile = cut ? blockIdx.y / p.segments : blockIdx.y, own_segment = blockIdx.y - token_tile * p.segments;
  const int first_token = token_tile * TOKENS, tokens = min(TOKENS, p.tokens - first_token);
  const int first_step = cut ? own_segment * p.segment_steps : 0;
  const int stop_step = cut ? min(first_step + p.segment_steps, steps) : steps;
  const auto x_start = [&](int token) { return ((first_token + token) * gridDim.z + blockIdx.z) * p.input.inputs; };
  const WeightRow own = weight_row(p.weight, rows, p.columns, first_row + min(thin_row(), own_rows - 1));
  const uint32_t* codebook = stage_codebook<FORMAT, THIN_THREADS>(p.codebook);
  with_count<TOKENS / FRAGMENT_TOKENS>(ceil_div(tokens, FRAGMENT_TOKENS), [&](auto fragments) {
    tile.template multiply<FORMAT, AHEAD, decltype(fragments)::value>(p.input, tokens, x_start, own, first_step,
                                                                      stop_step, codebook);
  });

  const auto store = [&](int token, float sum) {
    const int place = (first_token + token) * rows + first_row + lane_id();
    if (token >= tokens || lane_id() >= own_rows) return;
    if (p.out) p.out[place] = sum;
    else p.half_out[place] = __float2half(sum);
  };
  if (!cut) {
    for (int token = warp_id(); token < tokens; token += THIN_WARPS) store(token, tile.sum(token, lane_id()));
    return;
  }
  const int number = (token_tile * gridDim.z + blockIdx.z) * gridDim.x + blockIdx.x;
  float* own_sums = p.partial_sums + number * p.segments * THIN_THREADS + threadIdx.x;
  own_sums[own_segment * THIN_THREADS] = tile.sum(warp_id(), lane_id());
  if (!arrives_last(p.arrivals + number, p.segments)) return;
  float total = 0.0f;
#pragma unroll 1
  for (int first = 0; first < p.segments; first += SUM_BATCH) {
    float sums[SUM_BATCH];
#pragma unroll
    for (int i = 0; i < SUM_BATCH; ++i) sums[i] = load_fresh(own_sums + min(first + i, p.segments - 1) * THIN_THREADS);
#pragma unroll
    for (int i = 0; i < SUM_BATCH; ++i) total += first + i < p.segments ? sums[i] : 0.0f;
  }
  store(warp_id(), total);
}

// For a grid of few blocks, each of which must hide the latency of memory by prefetching.
KERNEL(linear_gemv_deep, THIN_THREADS, FEW_BLOCKS)(
    const half* __restrict__ x, int tokens, int first_input, int inputs, const uint8_t* __restrict__ weight,
    int part_rows, int columns, const uint32_t* __restrict__ codebook, float* out, half* half_out,
    const uint8_t* __restrict__ second, int second_rows, float* second_out, int segments, int segment_steps,
    float* partial_sums, int* arrivals) {
  linear_gemv<FRAGMENT_TOKENS, DEEP_AHEAD>(
      {{x, first_input, inputs}, tokens, weight, part_rows, columns, codebook, out, half_out, second,
       second_rows, second_out, segments, segment_steps, partial_sums, arrivals});
}

// For a grid of many blocks, which hide one another's latency.
KERNEL(linear_gemv_shallow, THIN_THREADS, MANY_BLOCKS)(
    const half* __restrict__ x, int tokens, int first_input, int inputs, const uint8_t* __restrict__ weight,
    int part_rows, int columns, const uint32_t* __restrict__ codebook, float* out, half* half_out,
    const uint8_t* __restrict__ second, int second_rows, float* second_out, int segments, int segment_steps,
    float* partial_sums, int* arrivals) {
  linear_gemv<FRAGMENT_TOKENS, 1>(
      {{x, first_input, inputs}, tokens, weight, part_rows, columns, codebook, out, half_out, second,
       second_rows, second_out, segments, segment_steps, partial_sums, arrivals});
}

// For a short prompt: a block takes WIDE_TOKENS tokens.
KERNEL(linear_gemv_wide, THIN_THREADS, FEW_BLOCKS)(
    const half* __restrict__ x, int tokens, int first_input, int inputs, const uint8_t* __restrict__ weight,
    int part_rows, int columns, const uint32_t* __restrict__ codebook, float* out, half* half_out,
    const uint8_t* __restrict__ second, int second_rows, float* second_out, int segments, int segment_steps,
    float* partial_sums, int* arrivals) {
  linear_gemv<WIDE_TOKENS, 1>(
      {{x, first_input, inputs}, tokens, weight, part_rows, columns, codebook, out, half_out, second,
       second_rows, second_out, segments, segment_steps, partial_sums, arrivals});
}
