// The experts of a decode step: the routed ones by dp4a on 8-bit activations, and beside them the shared one.
//
// The grid is (tiles of weight rows, picks), after some blocks for each 8 tokens of the shared expert, if it is given.
// The cost is the instructions that unpack the weights, so one pick's blocks also work for the expert's next few, whose
// own blocks leave at once. A block that took all would finish last, so it takes `picks_at_once`, which changes no bit.
// One build for each weight format.
// And one for the drafter's MXFP4.
#include "last_block.cuh"
#include "quantized_product.cuh"
#include "thin_product.cuh"

constexpr int THREADS = 256;
constexpr int UP_LANES = 16;
constexpr int DOWN_LANES = 8;  // fewer, as the rows of `down` are shorter
constexpr int BLOCK_PICKS = 3;
constexpr int ROWS_AT_ONCE = 2;
constexpr int SHARED_AHEAD = 2;
// With three blocks on a multiprocessor, a round needs fewer waves, and a block's start hides behind the others.
constexpr int MIN_BLOCKS = LEAN<FORMAT> ? 3 : sizeof(FORMAT::Raw) <= 20 ? 2 : 1;
static_assert(THREADS == THIN_THREADS && THREADS == QUANTIZED_THREADS);

using UpTile = QuantizedTile<UP_LANES, BLOCK_PICKS, ROWS_AT_ONCE, 1>;
using DownTile = QuantizedTile<DOWN_LANES, BLOCK_PICKS, ROWS_AT_ONCE, 1>;
using SharedFormat = Q5_K;  // the released model's type; any other gets launches of its own

union Staging {
  QuantizedRow x[BLOCK_PICKS];
  ThinTile<FRAGMENT_TOKENS> shared_expert;
};

// Pick i = token x k + place chose experts[i], and reads row i / picks_per_row of the activations.
struct Picks {
  const int* experts;
  int count, picks_per_row, at_once;
};

// The picks that the blocks of `own_pick` multiply: it and its expert's next few, or none if an earlier pick's do.
DEVICE BlockPicks find_picks(const Picks& picks, int own_pick, int expert) {
  int earlier = 0, count = 0, found = 0;
  for (int first = 0; first < picks.count; first += WARP) {
    const int pick = first + lane_id();
    const bool same = pick < picks.count && picks.experts[pick] == expert;
    earlier += __popc(__ballot_sync(ALL_LANES, same && pick < own_pick));
    uint32_t lanes = __ballot_sync(ALL_LANES, same && pick >= own_pick);
    for (; lanes != 0 && count < picks.at_once; lanes &= lanes - 1, ++count) {
      if (lane_id() == count) found = first + __ffs(lanes) - 1;
    }
  }
  return {earlier % picks.at_once == 0 ? count : 0, found / picks.picks_per_row, found};
}

// `matrix` is that of an expert at the arena's start. An expert lacks a slot only once its fetch has failed, and the
// round with it.
template <class Tile, class Output>
DEVICE void multiply_expert(QuantizedRow* x, const Activations& activations, const Picks& picks, int own_pick,
                            const int64_t* slots, ExpertMatrix matrix, const Output& output) {
  const int expert = picks.experts[own_pick];
  const int64_t slot = slots[expert];
  const BlockPicks own = find_picks(picks, own_pick, expert);
  matrix.data += slot;
  if (slot >= 0 && own.count > 0) {
    Tile::template multiply<FORMAT, LEAN<FORMAT>>(x, activations, own, matrix, blockIdx.x, output);
  }
}

// The routed matrix is `gate` stacked on `up`.
// `out` has a row for each pick, and then the shared expert's for each token.
KERNEL(expert_up_gemv, THREADS, MIN_BLOCKS)(
    const half* __restrict__ x, const int8_t* __restrict__ x_codes, const float* __restrict__ x_scales, int tokens,
    const int* __restrict__ experts, int k, int picks_at_once, const uint8_t* __restrict__ arena,
    const int64_t* __restrict__ slots, int64_t offset, int rows, int columns, const uint32_t* __restrict__ codebook,
    const uint8_t* __restrict__ shared_gate, const uint8_t* __restrict__ shared_up, float limit, half* out) {
  __shared__ Staging staging;
  constexpr int SHARED_PAIRS = THIN_ROWS / 2, SHARED_BLOCKS = UpTile::ROWS / THIN_ROWS;
  const int width = rows / 2, picks = tokens * k;
  const int pick = blockIdx.y - (shared_gate ? SHARED_BLOCKS * ceil_div(tokens, FRAGMENT_TOKENS) : 0);
  const TileInput input{x, 0, columns};
  if (pick < 0) {
    auto& tile = staging.shared_expert;
    const int first = (blockIdx.x * SHARED_BLOCKS + blockIdx.y % SHARED_BLOCKS) * SHARED_PAIRS;
    const int first_token = blockIdx.y / SHARED_BLOCKS * FRAGMENT_TOKENS;
    const uint8_t* matrix = thin_row() < SHARED_PAIRS ? shared_gate : shared_up;
    tile.multiply<SharedFormat, SHARED_AHEAD>(
        input, min(tokens - first_token, FRAGMENT_TOKENS), [&](int token) { return (first_token + token) * columns; },
        weight_row(matrix, width, columns, min(first + thin_row() % SHARED_PAIRS, width - 1)), 0,
        ceil_div(columns, THIN_DEPTH), nullptr);
    const int token = first_token + warp_id(), row = lane_id();
    if (token < tokens && row < SHARED_PAIRS && first + row < width) {
      const float gate = tile.sum(warp_id(), row), up = tile.sum(warp_id(), SHARED_PAIRS + row);
      out[(picks + token) * width + first + row] = swiglu(gate, up, limit);
    }
    return;
  }
  multiply_expert<UpTile>(staging.x, {input, x_codes, x_scales}, {experts, picks, k, picks_at_once}, pick, slots,
                          {arena + offset, rows, columns, codebook}, GatedOutput{out, limit});
}

// x and `outputs` have a row for each pick, and then the shared expert's for each token; unless `shared_down` is given,
// its outputs are there already. The last block of a tile adds them up, by rising expert and the shared one last.
KERNEL(expert_down_gemv, THREADS, MIN_BLOCKS)(
    const half* __restrict__ x, const int8_t* __restrict__ x_codes, const float* __restrict__ x_scales, int first_input,
    int inputs, int tokens, const int* __restrict__ experts, int k, int picks_at_once,
    const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots, int64_t offset, int rows, int columns,
    const uint32_t* __restrict__ codebook, const uint8_t* __restrict__ shared_down,
    const float* __restrict__ pick_weights, float* outputs, int* arrivals, float* out) {
  __shared__ Staging staging;
  constexpr int TILE_ROWS = DownTile::ROWS, SHARED_BLOCKS = TILE_ROWS / THIN_ROWS;
  const int picks = tokens * k, tile = blockIdx.x;
  const int pick = blockIdx.y - (shared_down ? SHARED_BLOCKS * ceil_div(tokens, FRAGMENT_TOKENS) : 0);
  const TileInput input{x, first_input, inputs};
  if (pick < 0) {
    const int first = tile * TILE_ROWS + blockIdx.y % SHARED_BLOCKS * THIN_ROWS;
    const int first_token = blockIdx.y / SHARED_BLOCKS * FRAGMENT_TOKENS;
    staging.shared_expert.multiply<SharedFormat, SHARED_AHEAD>(
        input, min(tokens - first_token, FRAGMENT_TOKENS),
        [&](int token) { return (picks + first_token + token) * inputs; },
        weight_row(shared_down, rows, columns, min(first + thin_row(), rows - 1)), 0, ceil_div(columns, THIN_DEPTH),
        nullptr);
    const int token = first_token + warp_id(), row = first + lane_id();
    if (token < tokens && row < rows) {
      outputs[(picks + token) * rows + row] = staging.shared_expert.sum(warp_id(), lane_id());
    }
  } else {
    multiply_expert<DownTile>(staging.x, {input, x_codes, x_scales}, {experts, picks, 1, picks_at_once}, pick, slots,
                              {arena + offset, rows, columns, codebook}, PlainOutput{outputs});
  }
  if (!arrives_last(arrivals + tile, gridDim.y)) return;

  // Of a sequence's worth of tokens, nothing is stored until all is loaded, so that the loads overlap.
  constexpr int TOKENS_AT_ONCE = THREADS / TILE_ROWS, TURNS = (SEQUENCE_ROWS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;
  const int row = tile * TILE_ROWS + threadIdx.x % TILE_ROWS;
  if (row >= rows) return;
#pragma unroll 1
  for (int first_token = threadIdx.x / TILE_ROWS; first_token < tokens; first_token += TURNS * TOKENS_AT_ONCE) {
    const auto token_at = [&](int turn) { return first_token + turn * TOKENS_AT_ONCE; };
    float totals[TURNS] = {}, shared[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      shared[turn] = load_fresh(outputs + (picks + min(token_at(turn), tokens - 1)) * rows + row);
    }
#pragma unroll 6
    for (int place = 0; place < k; ++place) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const int each = min(token_at(turn), tokens - 1) * k + place;
        totals[turn] = fmaf(pick_weights[each], load_fresh(outputs + each * rows + row), totals[turn]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (token_at(turn) < tokens) out[token_at(turn) * rows + row] = totals[turn] + shared[turn];
    }
  }
}
