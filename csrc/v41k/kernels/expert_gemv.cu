// The experts of a decode step: the routed ones by dp4a on 8-bit activations, and beside them the shared one.
//
// The first blocks have the shared expert's tiles, if it is given, for 8 tokens each. The others are (picks, tiles of
// weight rows). The cost is the instructions that unpack the weights, so one pick's blocks also work for the expert's
// next few, whose own blocks leave at once. A block that took all would finish last, so it takes `picks_at_once`, which
// changes no bit.
// One build for each weight format.
// And one for the drafter's MXFP4.
#include "last_block.cuh"
#include "quantized_row.cuh"
#include "swiglu.cuh"
#include "thin_product.cuh"

constexpr int THREADS = 256;
constexpr int LANE_ROWS = 4;    // weight rows that share each load of activations
constexpr int UP_LANES = 16;    // lanes that walk a row together, a group each
constexpr int DOWN_LANES = 8;   // fewer, as the rows of `down` are shorter
constexpr int BLOCK_PICKS = 3;
constexpr int DOWN_SHARED_BLOCKS = 4;  // for each tile of rows and of tokens
constexpr int SHARED_AHEAD = 2;
constexpr int MIN_BLOCKS = sizeof(FORMAT::Raw) <= 20 ? 2 : 1;
constexpr bool LOADS_AHEAD = sizeof(FORMAT::Raw) <= 48;  // wider groups would not fit the registers twice
static_assert(THREADS == THIN_THREADS);

using SharedFormat = Q5_K;  // the released model's type; any other gets launches of its own

union Staging {
  QuantizedRow x[BLOCK_PICKS];
  ThinTile<FRAGMENT_TOKENS> shared_expert;
};

// A dot product of 16 bytes. Summing onto the bits of 1.5 x 2^23 gives a float that is off by exactly that much, which
// saves a slow conversion.
DEVICE float dot16(const uint32_t* codes, const int4& x) {
  constexpr int BIAS_BITS = 0x4b400000;
  int sum = __dp4a(static_cast<int>(codes[0]), x.x, BIAS_BITS);
  sum = __dp4a(static_cast<int>(codes[1]), x.y, sum);
  sum = __dp4a(static_cast<int>(codes[2]), x.z, sum);
  sum = __dp4a(static_cast<int>(codes[3]), x.w, sum);
  return __int_as_float(sum) - __int_as_float(BIAS_BITS);
}

// Unpacks an integer format's group. Float formats are multiplied as they are.
template <class Format>
DEVICE auto decode(const typename Format::Raw& raw, int group, const uint32_t* codebook) {
  if constexpr (Format::INTEGER) return Format::unpack(raw, group, codebook);
  else return raw;
}

// A group's dot product. It uses fmaf, so that every unrolled copy rounds alike, whatever the token's place.
template <class Format, class Weights>
DEVICE float dot_group(const Weights& weights, const int4& first, const int4& second) {
  float sum = 0.0f;
  if constexpr (Format::INTEGER) {
    sum = __fmul_rn(weights.scales[0], dot16(weights.codes, first));
    sum = fmaf(weights.scales[1], dot16(weights.codes + 4, second), sum);
    if constexpr (Format::HAS_OFFSET) {
      const uint32_t ones[4] = {0x01010101u, 0x01010101u, 0x01010101u, 0x01010101u};
      sum = fmaf(-weights.offset, dot16(ones, first) + dot16(ones, second), sum);
    }
  } else {
    const int words[GROUP_WORDS] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      sum = fmaf(Format::value(weights, i), static_cast<int8_t>(byte_of(words[i / 4], i % 4)), sum);
    }
  }
  return sum;
}

// Pick i = token x k + place chose experts[i], and reads row i / picks_per_row of the activations.
struct Picks {
  const int* experts;
  int count, picks_per_row, at_once;
};

// One matrix of each expert.
struct Routed {
  const uint8_t* arena;
  const int64_t* slots;
  int64_t offset;
  int rows, columns;
  const uint32_t* codebook;
};

// Multiplies the expert of `own_pick` by the rows of up to BLOCK_PICKS of its picks. An expert lacks a slot only once
// its fetch has failed, and the round with it. A run of LANES lanes has the weight rows `row_at(0)` to
// `row_at(LANE_ROWS - 1)`, and its first lane calls `store(pick, sums)`.
template <int LANES, class RowAt, class Store>
DEVICE void multiply_expert(QuantizedRow* x, const TileInput& input, const Picks& picks, int own_pick,
                            const Routed& routed, RowAt row_at, Store store) {
  static_assert(LANES % GROUPS_PER_BLOCK == 0);  // so a lane keeps its place within the blocks
  const int expert = picks.experts[own_pick], groups = routed.columns / GROUP;
  const int64_t slot = routed.slots[expert];
  int own_picks[BLOCK_PICKS] = {}, earlier = 0, count = 0;
  for (int first = 0; first < picks.count; first += WARP) {
    const int pick = first + lane_id();
    const bool same = pick < picks.count && picks.experts[pick] == expert;
    earlier += __popc(__ballot_sync(ALL_LANES, same && pick < own_pick));
    uint32_t lanes = __ballot_sync(ALL_LANES, same && pick >= own_pick);
    for (; lanes != 0 && count < picks.at_once; lanes &= lanes - 1, ++count) {
#pragma unroll
      for (int i = 0; i < BLOCK_PICKS; ++i) own_picks[i] = i == count ? first + __ffs(lanes) - 1 : own_picks[i];
    }
  }
  if (slot < 0 || earlier % picks.at_once != 0) return;

  const Planes planes{routed.arena + slot + routed.offset, routed.rows * groups};
  const int first_group = threadIdx.x % LANES;
  int row_starts[LANE_ROWS];
  FORMAT::Raw raw[LANE_ROWS];
#pragma unroll
  for (int row = 0; row < LANE_ROWS; ++row) {
    row_starts[row] = row_at(row) * groups;
    raw[row] = FORMAT::load(planes, row_starts[row] + min(first_group, groups - 1));
  }
  const uint32_t* staged = stage_codebook<FORMAT, THREADS>(routed.codebook);
#pragma unroll
  for (int i = 0; i < BLOCK_PICKS; ++i) {
    if (i > 0 && i >= count) break;
    const half* row = input.x + own_picks[i] / picks.picks_per_row * input.inputs;
    x[i].fill<THREADS>({row, input.first_input, input.inputs}, routed.columns);
  }
  __syncthreads();

  with_count<BLOCK_PICKS>(count, [&](auto counted) {
    constexpr int COUNT = decltype(counted)::value;
    float sums[COUNT][LANE_ROWS] = {};
#pragma unroll 1
    for (int group = first_group; group < groups; group += LANES) {
      FORMAT::Raw current[LANE_ROWS];
#pragma unroll
      for (int row = 0; LOADS_AHEAD && row < LANE_ROWS; ++row) {
        current[row] = raw[row];
        if (group + LANES < groups) raw[row] = FORMAT::load(planes, row_starts[row] + group + LANES);
      }
      int4 first[COUNT], second[COUNT];
      float scales[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        first[i] = x[i].codes[0][group], second[i] = x[i].codes[1][group], scales[i] = x[i].scales[group];
      }
#pragma unroll
      for (int row = 0; row < LANE_ROWS; ++row) {
        if (!LOADS_AHEAD) current[row] = FORMAT::load(planes, row_starts[row] + group);
        const auto weights = decode<FORMAT>(current[row], first_group, staged);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          sums[i][row] = fmaf(scales[i], dot_group<FORMAT>(weights, first[i], second[i]), sums[i][row]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
#pragma unroll
      for (int row = 0; row < LANE_ROWS; ++row) sums[i][row] = lanes_sum(sums[i][row], LANES);
      if (first_group == 0) store(own_picks[i], sums[i]);
    }
  });
}

// The routed matrix is `gate` stacked on `up`. A thread gets the same rows of both, so it can apply the activation.
// `out` has a row for each pick, and then the shared expert's for each token.
KERNEL(expert_up_gemv, THREADS, MIN_BLOCKS)(
    const half* __restrict__ x, int tokens, const int* __restrict__ experts, int k, int picks_at_once,
    const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots, int64_t offset, int rows, int columns,
    const uint32_t* __restrict__ codebook, const uint8_t* __restrict__ shared_gate,
    const uint8_t* __restrict__ shared_up, float limit, half* out) {
  __shared__ Staging staging;
  constexpr int PAIRS = LANE_ROWS / 2, SHARED_PAIRS = THIN_ROWS / 2, TILE_PAIRS = THREADS / UP_LANES * PAIRS;
  const int width = rows / 2, picks = tokens * k, tiles = ceil_div(width, TILE_PAIRS);
  const int shared_tiles = ceil_div(width, SHARED_PAIRS);
  const int block = static_cast<int>(blockIdx.x) - (shared_gate ? shared_tiles * ceil_div(tokens, FRAGMENT_TOKENS) : 0);
  const TileInput input{x, 0, columns};
  if (block < 0) {
    auto& tile = staging.shared_expert;
    const int first = blockIdx.x % shared_tiles * SHARED_PAIRS;
    const int first_token = blockIdx.x / shared_tiles * FRAGMENT_TOKENS;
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
  const int first = block % tiles * TILE_PAIRS + threadIdx.x / UP_LANES * PAIRS;
  const auto row_at = [&](int i) { return min(first + i % PAIRS, width - 1) + i / PAIRS * width; };
  const auto store = [&](int pick, const float (&sums)[LANE_ROWS]) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      if (first + i < width) out[pick * width + first + i] = swiglu(sums[i], sums[PAIRS + i], limit);
    }
  };
  multiply_expert<UP_LANES>(staging.x, input, {experts, picks, k, picks_at_once}, block / tiles,
                            {arena, slots, offset, rows, columns, codebook}, row_at, store);
}

// x and `outputs` have a row for each pick, and then the shared expert's for each token; unless `shared_down` is given,
// its outputs are there already. The last block of a tile adds them up, by rising expert and the shared one last.
KERNEL(expert_down_gemv, THREADS, MIN_BLOCKS)(
    const half* __restrict__ x, int first_input, int inputs, int tokens, const int* __restrict__ experts, int k,
    int picks_at_once, const uint8_t* __restrict__ arena, const int64_t* __restrict__ slots, int64_t offset, int rows,
    int columns, const uint32_t* __restrict__ codebook, const uint8_t* __restrict__ shared_down,
    const float* __restrict__ pick_weights, float* outputs, int* arrivals, float* out) {
  __shared__ Staging staging;
  constexpr int TILE_ROWS = THREADS / DOWN_LANES * LANE_ROWS;
  static_assert(TILE_ROWS == DOWN_SHARED_BLOCKS * THIN_ROWS);
  const int picks = tokens * k, tiles = ceil_div(rows, TILE_ROWS);
  const int shared_blocks = shared_down ? DOWN_SHARED_BLOCKS * ceil_div(tokens, FRAGMENT_TOKENS) : 0;
  const int tile = blockIdx.x % tiles, pick = static_cast<int>(blockIdx.x / tiles) - shared_blocks;
  const TileInput input{x, first_input, inputs};
  if (pick < 0) {
    const int first = tile * TILE_ROWS + (pick + shared_blocks) % DOWN_SHARED_BLOCKS * THIN_ROWS;
    const int first_token = (pick + shared_blocks) / DOWN_SHARED_BLOCKS * FRAGMENT_TOKENS;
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
    const int first = tile * TILE_ROWS + threadIdx.x / DOWN_LANES * LANE_ROWS;
    const auto row_at = [&](int i) { return min(first + i, rows - 1); };
    const auto store = [&](int pick, const float (&sums)[LANE_ROWS]) {
#pragma unroll
      for (int i = 0; i < LANE_ROWS; ++i) {
        if (first + i < rows) outputs[pick * rows + first + i] = sums[i];
      }
    };
    multiply_expert<DOWN_LANES>(staging.x, input, {experts, picks, 1, picks_at_once}, pick,
                                {arena, slots, offset, rows, columns, codebook}, row_at, store);
  }
  if (!arrives_last(arrivals + tile, picks + shared_blocks)) return;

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
