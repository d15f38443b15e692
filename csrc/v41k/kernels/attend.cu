// Sparse attention. One row is both key and value for every head, so a token's 16 heads are the rows of a wmma tile.
//
// A token's list is its window, oldest first and padded to whole tiles, then its selection. The grid is (tokens, tiles
// of heads, splits of the list). A prefill has one split. A decode step has too few tokens to fill the card, so it
// splits the list at fixed places, and the last block to finish joins the parts. Each warp owns a quarter of the 512
// entries: of the queries, which it rotates and holds as fragments, of the rows, which only it loads and reads, and of
// the output. The softmax is online.
#include "last_block.cuh"
#include "packing.cuh"
#include "rope.cuh"

constexpr int THREADS = 128;
constexpr int WIDTH = 512;
constexpr int TILE_HEADS = 16;
constexpr int TILE_ROWS = 32;
constexpr int PACKED_BYTES = WIDTH / 2 + WIDTH / LATENT_BLOCK;

constexpr int WARPS = THREADS / WARP, TILE_PARTS = TILE_ROWS / FRAGMENT;
constexpr int SLICE = WIDTH / WARPS, SLICE_FRAGMENTS = SLICE / FRAGMENT, SLICE_VECTORS = SLICE / VECTOR;
constexpr int ROW_STRIDE = SLICE + VECTOR, SHARE_STRIDE = TILE_ROWS + VECTOR;
constexpr int LANE_PAIRS = SLICE / (2 * WARP);
constexpr int HEAD_LANES = THREADS / TILE_HEADS;  // the lanes that do one head's softmax, on four rows each
static_assert(TILE_ROWS == WARP && TILE_ROWS == 4 * HEAD_LANES);

union WarpSlice {
  alignas(32) half rows[TILE_ROWS * ROW_STRIDE];
  alignas(32) float output[TILE_HEADS * SLICE];
};

struct AttentionShared {
  WarpSlice slices[WARPS];
  alignas(32) float logits[WARPS][TILE_HEADS * TILE_ROWS];  // each warp's part of the products
  alignas(32) half shares[TILE_HEADS * SHARE_STRIDE];
  alignas(32) float decay[TILE_HEADS * FRAGMENT];  // a head's factor, repeated along its row to load as a fragment
  float reciprocals[TILE_HEADS];  // of each head's softmax total
  float2 turns[WIDTH / 2];        // (cos, sin) of each pair
};

// Copies this warp's slice of a tile of FP16 rows. Lane i has the number of the i-th `row`, or -1 for none.
DEVICE void stage_halves(half* slice, const half* cache, int row) {
  constexpr int AT_ONCE = WARP / SLICE_VECTORS;
  const int entry = lane_id() % SLICE_VECTORS * VECTOR, first = lane_id() / SLICE_VECTORS;
  uint4 loaded[TILE_ROWS / AT_ONCE];
#pragma unroll
  for (int i = 0; i < TILE_ROWS / AT_ONCE; ++i) {
    const int64_t source = __shfl_sync(ALL_LANES, row, first + i * AT_ONCE);
    loaded[i] = source < 0 ? zero_vector() : load_vector(cache + source * WIDTH + warp_id() * SLICE + entry);
  }
  __syncwarp();  // the slice's last readers are done
#pragma unroll
  for (int i = 0; i < TILE_ROWS / AT_ONCE; ++i) {
    store_vector(slice + (first + i * AT_ONCE) * ROW_STRIDE + entry, loaded[i]);
  }
  __syncwarp();
}

// A warp's slice of a tile of packed rows. It takes so few registers that it can be loaded a tile ahead.
struct PackedSlice {
  static constexpr int PIECE = 2 * LATENT_BLOCK;  // the entries that a lane has of a row
  static constexpr int ROW_LANES = SLICE / PIECE, AT_ONCE = WARP / ROW_LANES;
  uint4 codes[ROW_LANES];
  uint32_t scales[ROW_LANES];

  // Takes `row` as stage_halves does. For an absent row it loads the first, as a branch would make the loads wait.
  DEVICE void load(const uint8_t* cache, int row) {
    const int entry = warp_id() * SLICE + lane_id() % ROW_LANES * PIECE;
#pragma unroll
    for (int i = 0; i < ROW_LANES; ++i) {
      const int64_t source = __shfl_sync(ALL_LANES, max(row, 0), lane_id() / ROW_LANES + i * AT_ONCE);
      const uint8_t* bytes = cache + source * PACKED_BYTES;
      codes[i] = *reinterpret_cast<const uint4*>(bytes + entry / 2);
      scales[i] = *reinterpret_cast<const uint16_t*>(bytes + WIDTH / 2 + entry / LATENT_BLOCK);
    }
  }

  // A row whose bit in `present` is not set gets scales of zero.
  DEVICE void stage(half* slice, uint32_t present) const {
    // Half of the lanes start with their second block, or two lanes would store to each bank.
    const int start = lane_id() / 2 % 2;
    half* own = slice + lane_id() / ROW_LANES * ROW_STRIDE + lane_id() % ROW_LANES * PIECE;
    __syncwarp();  // the slice's last readers are done
#pragma unroll
    for (int i = 0; i < 2 * ROW_LANES; ++i) {
      const int block = i % 2 ^ start;
      const uint4 both = codes[i / 2];
      const bool is_present = present >> lane_id() / ROW_LANES & 1 << i / 2 * AT_ONCE;
      const uint32_t scale = is_present ? scales[i / 2] >> 8 * block & 0xff : 0;
      half* to = own + i / 2 * AT_ONCE * ROW_STRIDE + block * LATENT_BLOCK;
      store_vector(to, unpack_latent({block ? both.z : both.x, scale}));
      store_vector(to + VECTOR, unpack_latent({block ? both.w : both.y, scale}));
    }
    __syncwarp();
  }
};

// The entry of this warp's slice at which a lane's i-th pair starts.
DEVICE int pair_entry(int i) { return 2 * (i * WARP + lane_id()); }

// The partial results of one token's tile of heads. Each split stores its own average of the rows, which fits FP16.
struct Parts {
  half* averages;  // [heads, splits, WIDTH]
  float2* sizes;   // [heads, splits] of (peak, total)
  int splits;

  // Merges the splits in order, whichever finished last. A warp takes a head at a time, and a lane two vectors of it.
  DEVICE void join(int heads, const float2* turns, half* out) const {
    constexpr int BATCH = 10, LANE_VECTORS = WIDTH / (WARP * VECTOR);  // the released model's list is one batch
#pragma unroll 1
    for (int head = warp_id(); head < heads; head += WARPS) {
      float peak = -infinity(), total = 0.0f, sums[LANE_VECTORS][VECTOR] = {};
#pragma unroll 1
      for (int first = 0; first < splits; first += BATCH) {
        float2 size[BATCH];
        uint4 part[BATCH][LANE_VECTORS];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int own = head * splits + min(first + i, splits - 1);
          size[i] = load_fresh(sizes + own);
#pragma unroll
          for (int v = 0; v < LANE_VECTORS; ++v) {
            part[i][v] = load_fresh(reinterpret_cast<const uint4*>(averages + own * WIDTH) + v * WARP + lane_id());
          }
        }
        const float earlier_peak = peak;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) peak = fmaxf(peak, size[i].x);
        const float decay = __expf(earlier_peak - peak);
        total = __fmul_rn(total, decay);
#pragma unroll
        for (int j = 0; j < LANE_VECTORS * VECTOR; ++j) sums[j / VECTOR][j % VECTOR] *= decay;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const float weight = first + i < splits ? __fmul_rn(__expf(size[i].x - peak), size[i].y) : 0.0f;
          total += weight;
#pragma unroll
          for (int v = 0; v < LANE_VECTORS; ++v) add_weighted(sums[v], weight, part[i][v]);
        }
      }
      const float reciprocal = 1.0f / total;
#pragma unroll
      for (int v = 0; v < LANE_VECTORS; ++v) {
        const int column = (v * WARP + lane_id()) * VECTOR;
        uint32_t pairs[VECTOR / 2];
#pragma unroll
        for (int j = 0; j < VECTOR / 2; ++j) {
          const float2 average = make_float2(sums[v][2 * j] * reciprocal, sums[v][2 * j + 1] * reciprocal);
          const float2 turned = Rotation(turns[column / 2 + j]).inverse()(average);
          pairs[j] = bit_cast<uint32_t>(__floats2half2_rn(turned.x, turned.y));
        }
        store_vector(out + head * WIDTH + column, make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]));
      }
    }
  }

  DEVICE static void add_weighted(float (&sums)[VECTOR], float weight, uint4 halves) {
    const uint32_t pairs[VECTOR / 2] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
    for (int j = 0; j < VECTOR / 2; ++j) {
      const float2 pair = __half22float2(bit_cast<half2>(pairs[j]));
      sums[2 * j] = fmaf(weight, pair.x, sums[2 * j]), sums[2 * j + 1] = fmaf(weight, pair.y, sums[2 * j + 1]);
    }
  }
};

// A block takes `block_heads` heads, which changes no bit. With splits, `averages` and `sizes` hold each token's Parts.
KERNEL(attend, THREADS, 2)(const float* __restrict__ queries, const float* __restrict__ sinks, int heads,
                           int block_heads, const int* __restrict__ positions, const int* __restrict__ slots,
                           const half* __restrict__ window, int64_t window_slot_stride, int window_capacity,
                           int window_size, const int* __restrict__ window_ends, const void* __restrict__ latents,
                           bool packed, bool gathered, int64_t latent_slot_bytes,
                           const int* __restrict__ selection, int selection_size, int split_rows,
                           const float* __restrict__ frequencies, int pairs, half* out, half* averages, float* sizes,
                           int* arrivals) {
  __shared__ AttentionShared shared;
  const int64_t token = blockIdx.x;
  const int first_head = blockIdx.y * block_heads, tile_heads = min(block_heads, heads - first_head);
  const int64_t first_vector = token * heads + first_head;
  const int position = positions[token];
  window += slots[token] * window_slot_stride;
  const uint8_t* own_latents =
      static_cast<const uint8_t*>(latents) + (gathered ? token : slots[token]) * latent_slot_bytes;
  const int oldest = window_ends[token] - (window_size - 1);
  const int window_items = ceil_div(window_size, TILE_ROWS) * TILE_ROWS;
  const int start = blockIdx.z * split_rows, stop = min(start + split_rows, window_items + selection_size);
  WarpSlice& slice = shared.slices[warp_id()];

  // A tile's rows are fetched while the tile before it is worked on, and its indices a tile before that.
  const auto selected_in = [&](int first) {
    const int item = first + lane_id();
    return item >= window_items && item < stop ? selection[token * selection_size + item - window_items] : -1;
  };
  const auto halves_for = [&](int first) {
    return first < window_items ? window : reinterpret_cast<const half*>(own_latents);
  };
  int row, next_selected = selected_in(start);
  PackedSlice fetched;
  const auto fetch = [&](int first) {
    const int item = first + lane_id();
    row = gathered && next_selected >= 0 ? item - window_items : next_selected;
    if (item < min(window_size, stop) && oldest + item >= 0) row = (oldest + item) % window_capacity;
    if (packed && first >= window_items && first < stop) {
      fetched.load(own_latents, row);
    } else {
      fetched = {};  // so that it holds no registers while halves are staged
      const half* own = halves_for(first) + static_cast<int64_t>(row) * WIDTH + warp_id() * SLICE;
      if (row >= 0) prefetch_to_l2(own), prefetch_to_l2(own + SLICE / 2);
    }
    next_selected = selected_in(first + TILE_ROWS);  // last, or the instructions above would wait for it
  };

  // The sink is the first entry of the softmax: it starts every split's peak, and the first split's total.
  const int own_head = threadIdx.x / HEAD_LANES, head_lane = threadIdx.x % HEAD_LANES;
  float peak = own_head < tile_heads ? sinks[first_head + own_head] : 0.0f;
  float total = blockIdx.z == 0 ? 1.0f : 0.0f;

  float own_frequencies[LANE_PAIRS];
#pragma unroll
  for (int i = 0; i < LANE_PAIRS; ++i) {
    own_frequencies[i] = frequency_at(frequencies, pairs, warp_id() * SLICE + pair_entry(i), WIDTH);
  }
  float2 unturned[LANE_PAIRS][TILE_HEADS] = {};
#pragma unroll
  for (int head = 0; head < TILE_HEADS; ++head) {
    const float* own = queries + (first_vector + head) * WIDTH + warp_id() * SLICE;
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      if (head < tile_heads) unturned[i][head] = load_pair(own + pair_entry(i));
    }
  }
  fetch(start);
#pragma unroll
  for (int i = 0; i < LANE_PAIRS; ++i) {
    const int column = warp_id() * SLICE + pair_entry(i);
    const Rotation rotation(position, own_frequencies[i]);
    shared.turns[column / 2] = make_float2(rotation.cos, rotation.sin);
#pragma unroll
    for (int head = 0; head < TILE_HEADS; ++head) {
      store_pair(slice.rows + head * ROW_STRIDE + pair_entry(i), rotation(unturned[i][head]));
    }
  }
  __syncwarp();
  LeftFragment query[SLICE_FRAGMENTS];
  SumFragment output[SLICE_FRAGMENTS];
#pragma unroll
  for (int i = 0; i < SLICE_FRAGMENTS; ++i) {
    wmma::load_matrix_sync(query[i], slice.rows + i * FRAGMENT, ROW_STRIDE);
    wmma::fill_fragment(output[i], 0.0f);
  }

  for (int first = start; first < stop; first += TILE_ROWS) {
    const uint32_t present = __ballot_sync(ALL_LANES, row >= 0);  // the same in every warp
    if (present && packed && first >= window_items) {
      fetched.stage(slice.rows, present);
    } else if (present) {
      stage_halves(slice.rows, halves_for(first), row);
    }
    fetch(first + TILE_ROWS);
    if (!present) continue;

    // The tile's parts take turns, as each product waits for the one before it.
    SumFragment products[TILE_PARTS];
#pragma unroll
    for (int part = 0; part < TILE_PARTS; ++part) wmma::fill_fragment(products[part], 0.0f);
#pragma unroll
    for (int i = 0; i < SLICE_FRAGMENTS; ++i) {
#pragma unroll
      for (int part = 0; part < TILE_PARTS; ++part) {
        TransposedFragment keys;
        wmma::load_matrix_sync(keys, slice.rows + (part * ROW_STRIDE + i) * FRAGMENT, ROW_STRIDE);
        wmma::mma_sync(products[part], query[i], keys, products[part]);
      }
    }
#pragma unroll
    for (int part = 0; part < TILE_PARTS; ++part) {
      wmma::store_matrix_sync(shared.logits[warp_id()] + part * FRAGMENT, products[part], TILE_ROWS,
                              wmma::mem_row_major);
    }
    __syncthreads();

    float logits[4] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float4 part = reinterpret_cast<const float4*>(shared.logits[warp])[threadIdx.x];
      logits[0] += part.x, logits[1] += part.y, logits[2] += part.z, logits[3] += part.w;
    }
    float new_peak = peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      logits[i] = (present >> (4 * head_lane + i)) & 1 ? logits[i] * rsqrtf(static_cast<float>(WIDTH)) : -infinity();
      new_peak = fmaxf(new_peak, logits[i]);
    }
    new_peak = lanes_max(new_peak, HEAD_LANES);
    float added = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const half share = __float2half(__expf(logits[i] - new_peak));
      shared.shares[own_head * SHARE_STRIDE + 4 * head_lane + i] = share;
      added += __half2float(share);
    }
    const float decay = __expf(peak - new_peak);
    reinterpret_cast<float2*>(shared.decay)[threadIdx.x] = make_float2(decay, decay);
    total = fmaf(total, decay, lanes_sum(added, HEAD_LANES));
    peak = new_peak;
    __syncthreads();

    SumFragment decays;
    wmma::load_matrix_sync(decays, shared.decay, FRAGMENT, wmma::mem_row_major);
#pragma unroll
    for (int i = 0; i < SLICE_FRAGMENTS; ++i) {
#pragma unroll
      for (int j = 0; j < decays.num_elements; ++j) output[i].x[j] *= decays.x[j];
    }
#pragma unroll
    for (int part = 0; part < TILE_ROWS; part += FRAGMENT) {
      LeftFragment shares;
      wmma::load_matrix_sync(shares, shared.shares + part, SHARE_STRIDE);
#pragma unroll
      for (int i = 0; i < SLICE_FRAGMENTS; ++i) {
        RightFragment values;
        wmma::load_matrix_sync(values, slice.rows + part * ROW_STRIDE + i * FRAGMENT, ROW_STRIDE);
        wmma::mma_sync(output[i], shares, values, output[i]);
      }
    }
  }

  const int splits = gridDim.z;
  const bool whole = splits == 1;
  const Parts parts{averages + first_vector * splits * WIDTH, reinterpret_cast<float2*>(sizes) + first_vector * splits,
                    splits};
  if (head_lane == 0) {
    shared.reciprocals[own_head] = total == 0.0f ? 0.0f : 1.0f / total;  // a later split may have no weight
    if (!whole && own_head < tile_heads) parts.sizes[own_head * splits + blockIdx.z] = make_float2(peak, total);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < SLICE_FRAGMENTS; ++i) {
    wmma::store_matrix_sync(slice.output + i * FRAGMENT, output[i], SLICE, wmma::mem_row_major);
  }
  __syncthreads();
  out += first_vector * WIDTH;
  half* target = whole ? out : parts.averages + blockIdx.z * WIDTH;
#pragma unroll
  for (int i = 0; i < LANE_PAIRS; ++i) {
    const int column = warp_id() * SLICE + pair_entry(i);
    const Rotation back = Rotation(whole ? shared.turns[column / 2] : make_float2(1.0f, 0.0f)).inverse();
#pragma unroll 4
    for (int head = 0; head < tile_heads; ++head) {
      const float2 sum = load_pair(slice.output + head * SLICE + pair_entry(i));
      const float reciprocal = shared.reciprocals[head];
      store_pair(target + head * splits * WIDTH + column, back(make_float2(sum.x * reciprocal, sum.y * reciprocal)));
    }
  }
  if (!whole && arrives_last(arrivals + token * gridDim.y + blockIdx.y, splits))
    parts.join(tile_heads, shared.turns, out);
}
