// A token for each row of logits, without a sort. A row is spread over blocks, except where its cut is found.
// A row takes the parameters of its sequence's slot. Atomics only add integers or take their maximum, so every rank and
// every run arrives at the same token.
#include "noise.cuh"

constexpr int THREADS = 256;
constexpr int CHUNK = 2048;  // a block's tokens
constexpr int CUT_THREADS = 512;
constexpr int BINS = 2048;
constexpr int BINS_PER_THREAD = BINS / CUT_THREADS;
constexpr int TOKEN_BITS = 20;
constexpr int DRAFTS = SEQUENCE_ROWS - 1;
constexpr int BROKEN_LOGITS = -1;  // these two as in v41.ops.sampling
constexpr int NO_TOKEN_ALLOWED = -2;
constexpr int NO_PIVOT = 0x7fffffff;
constexpr uint64_t LAST_TOKEN = (1 << TOKEN_BITS) - 1;

// Gumbel noise lies between -3.7 and 36.8, so a token this far below the best cannot win, and its mass rounds to 0.
constexpr float REACH = 42.0f;
constexpr float BINS_PER_NAT = 48.0f;
constexpr float FULL_MASS = 0x1p43f;  // of the best token; 2^TOKEN_BITS of them fit 64 bits

// What the kernels pass on about a row. The wrapper allocates TALLY_WORDS for it.
struct Tally {
  uint64_t counts[BINS], masses[BINS];  // by distance from the best score
  uint64_t cut, winner;                 // as `rank_of` gives them
};
constexpr int TALLY_WORDS = 4098;
static_assert(sizeof(Tally) == TALLY_WORDS * sizeof(uint64_t));

DEVICE Tally& tally_of(int64_t* tallies, int row) { return reinterpret_cast<Tally*>(tallies)[row]; }

// Orders tokens by score, and those of equal score by falling id. Never 0.
DEVICE uint64_t rank_of(float score, int token) {
  return static_cast<uint64_t>(ordered_key(score)) << TOKEN_BITS | (LAST_TOKEN - token);
}
DEVICE int token_of(uint64_t rank) { return LAST_TOKEN - (rank & LAST_TOKEN); }

// Whether a row has a logit that is not finite, which makes its chunk's entry in `peaks` NaN. The whole warp calls
// this.
DEVICE bool is_broken(const float* peaks, int chunks) {
  bool broken = false;
  for (int chunk = lane_id(); chunk < chunks; chunk += WARP) broken |= isnan(peaks[chunk]);
  return __any_sync(ALL_LANES, broken);
}

// The tokens of a row that min-p keeps and that could win: none, if the row is broken.
struct Field {
  float best, least;

  DEVICE Field(const float* peaks, int chunks, float temperature, float log_min_p) {
    best = -infinity();
    for (int chunk = lane_id(); chunk < chunks; chunk += WARP) best = fmaxf(best, peaks[chunk]);
    best = is_broken(peaks, chunks) ? infinity() : lanes_max(best);
    least = temperature > 0.0f ? best + log_min_p : best;
  }

  DEVICE bool holds(float score) const { return score >= least && best - score < REACH; }
  DEVICE int bin(float score) const { return static_cast<int>((best - score) * BINS_PER_NAT); }
  DEVICE uint64_t mass(float score) const { return static_cast<uint64_t>(expf(score - best) * FULL_MASS); }
};

// Applies the bias, the penalties, the temperature and the mask. `scores` is padded to whole chunks.
KERNEL(score_tokens, THREADS, 4)(const float* __restrict__ logits, int64_t logits_stride, int vocab_size,
                                 const int* __restrict__ slots, const uint32_t* __restrict__ masks,
                                 const int* __restrict__ drafts, const float* __restrict__ bias,
                                 const int* __restrict__ uses, const float* __restrict__ penalties,
                                 const float* __restrict__ temperature, float* __restrict__ scores,
                                 float* __restrict__ peaks, int64_t* tallies) {
  __shared__ float warp_peaks[THREADS / WARP];
  const int row = blockIdx.y, chunks = gridDim.x, slot = slots[row];
  for (int word = blockIdx.x * THREADS + threadIdx.x; word < TALLY_WORDS; word += chunks * THREADS) {
    tallies[row * TALLY_WORDS + word] = 0;
  }
  logits += row * logits_stride;
  masks += row * ceil_div(vocab_size, WARP);
  bias += slot * vocab_size, uses += slot * vocab_size, penalties += 3 * slot;
  const float repetition = penalties[0], frequency = penalties[1], presence = penalties[2], divisor = temperature[slot];
  int earlier[DRAFTS];
#pragma unroll
  for (int i = 0; i < DRAFTS; ++i) earlier[i] = drafts[row * DRAFTS + i];

  float peak = -infinity();
  bool broken = false;
#pragma unroll 4
  for (int token = blockIdx.x * CHUNK + threadIdx.x; token < (blockIdx.x + 1) * CHUNK; token += THREADS) {
    float score = -infinity();
    if (token < vocab_size) {
      broken |= !isfinite(logits[token]);
      score = logits[token] + bias[token];
      int use = uses[token];
#pragma unroll
      for (int i = 0; i < DRAFTS; ++i) use += earlier[i] == token ? 2 : 0;
      if (use > 0) score = score > 0.0f ? __fdiv_rn(score, repetition) : __fmul_rn(score, repetition);
      if (use > 1) score = __fsub_rn(__fsub_rn(score, __fmul_rn(frequency, use / 2)), presence);
      if (divisor > 0.0f) score = __fdiv_rn(score, divisor);
      if (!(masks[token / WARP] >> token % WARP & 1)) score = -infinity();
    }
    scores[row * chunks * CHUNK + token] = score;
    peak = fmaxf(peak, score);
  }
  peak = lanes_max(peak);
  if (lane_id() == 0) warp_peaks[warp_id()] = peak;
  broken = __syncthreads_or(broken);
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / WARP; ++warp) peak = fmaxf(peak, warp_peaks[warp]);
    peaks[row * chunks + blockIdx.x] = broken ? __uint_as_float(0x7fc00000u) : peak;
  }
}

// Fills the histograms for top-k and top-p. They are in global memory, as Volta has no 64-bit addition in shared
// memory.
KERNEL(weigh_tokens, THREADS, 4)(const float* __restrict__ scores, const float* __restrict__ peaks,
                                 const float* __restrict__ temperature, const float* __restrict__ log_min_p,
                                 const int* __restrict__ top_k, const float* __restrict__ top_p,
                                 const int* __restrict__ slots, int64_t* tallies) {
  const int row = blockIdx.y, chunks = gridDim.x, slot = slots[row];
  const bool by_count = top_k[slot] > 0, by_mass = top_p[slot] < 1.0f;
  if (!by_count && !by_mass) return;
  const Field field(peaks + row * chunks, chunks, temperature[slot], log_min_p[slot]);
  Tally& tally = tally_of(tallies, row);
  scores += (row * chunks + blockIdx.x) * CHUNK;
#pragma unroll
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    const float score = scores[i];
    if (!field.holds(score)) continue;
    if (by_count) atomicAdd(&tally.counts[field.bin(score)], 1ull);
    if (by_mass && field.mass(score) > 0) atomicAdd(&tally.masses[field.bin(score)], field.mass(score));
  }
}

struct Sums {
  uint64_t before, total;  // of the threads before this one, and of all
};

DEVICE Sums block_sums(uint64_t own) {
  __shared__ uint64_t warp_totals[CUT_THREADS / WARP];
  uint64_t running = own;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(ALL_LANES, running, distance);
    if (lane_id() >= distance) running += earlier;
  }
  __syncthreads();  // an earlier call may still be reading
  if (lane_id() == WARP - 1) warp_totals[warp_id()] = running;
  __syncthreads();
  Sums sums{running - own, 0};
#pragma unroll
  for (int warp = 0; warp < CUT_THREADS / WARP; ++warp) {
    if (warp < warp_id()) sums.before += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  return sums;
}

// The thread's share of the bins below `stop`.
DEVICE uint64_t own_bins(const uint64_t* histogram, int stop) {
  uint64_t sum = 0;
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; ++i) {
    const int bin = threadIdx.x * BINS_PER_THREAD + i;
    if (bin < stop) sum += histogram[bin];
  }
  return sum;
}

// The bin in which the best tokens reach a wanted weight, and its tokens. They are listed in any order.
struct Boundary {
  int bin;          // BINS if the whole field weighs less
  uint64_t wanted;  // the weight still wanted from this bin
  int members;
};

DEVICE Boundary find_boundary(const uint64_t* histogram, uint64_t wanted, const Field& field, const float* scores,
                              int count, int* members) {
  __shared__ Boundary found;
  __syncthreads();
  if (threadIdx.x == 0) found = {BINS, 0, 0};
  uint64_t before = block_sums(own_bins(histogram, BINS)).before;
  for (int bin = threadIdx.x * BINS_PER_THREAD; bin < (threadIdx.x + 1) * BINS_PER_THREAD; ++bin) {
    if (before < wanted && wanted <= before + histogram[bin]) found = {bin, wanted - before, 0};
    before += histogram[bin];
  }
  __syncthreads();

  const int bin = found.bin;
  constexpr int BATCH = 4;  // loads in flight for each thread
  for (int first = 4 * threadIdx.x; first < count && bin < BINS; first += 4 * BATCH * CUT_THREADS) {
    float4 loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int token = first + 4 * i * CUT_THREADS;
      const float none = -infinity();
      loaded[i] =
          token < count ? *reinterpret_cast<const float4*>(scores + token) : make_float4(none, none, none, none);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float four[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (field.holds(four[j]) && field.bin(four[j]) == bin) {
          members[atomicAdd(&found.members, 1)] = first + 4 * i * CUT_THREADS + j;
        }
      }
    }
  }
  __syncthreads();
  return found;
}

template <class Weight>
DEVICE uint64_t weight_from(uint64_t rank, const Boundary& boundary, const float* scores, const int* members,
                            Weight weight_of) {
  uint64_t own = 0;
  for (int i = threadIdx.x; i < boundary.members; i += CUT_THREADS) {
    const float score = scores[members[i]];
    if (rank_of(score, members[i]) >= rank) own += weight_of(score);
  }
  return block_sums(own).total;
}

// The rank of the member with which the boundary's weight is reached. Each step tries a member as the pivot of a
// quickselect: which one depends on the order of the list, but the result does not.
template <class Weight>
DEVICE uint64_t last_needed(const Boundary& boundary, const float* scores, const int* members, Weight weight_of) {
  __shared__ int pivot;
  uint64_t enough = 0, too_few = ~0ull;
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) pivot = NO_PIVOT;
    __syncthreads();
    for (int i = threadIdx.x; i < boundary.members; i += CUT_THREADS) {
      const uint64_t rank = rank_of(scores[members[i]], members[i]);
      // A scrambled choice, as equal scores are listed nearly in order.
      const int lot = static_cast<int>(splitmix64(rank) >> 54 << TOKEN_BITS) | members[i];
      if (enough < rank && rank < too_few) atomicMin(&pivot, lot);
    }
    __syncthreads();
    if (pivot == NO_PIVOT) return enough;
    const int token = pivot & LAST_TOKEN;
    const uint64_t rank = rank_of(scores[token], token);
    (weight_from(rank, boundary, scores, members, weight_of) >= boundary.wanted ? enough : too_few) = rank;
  }
}

// Finds the lowest rank that top-k, and then top-p, keep. A block for each row.
KERNEL(cut_tokens, CUT_THREADS, 1)(const float* __restrict__ scores, const float* __restrict__ peaks, int chunks,
                                   const float* __restrict__ temperature, const float* __restrict__ log_min_p,
                                   const int* __restrict__ top_k, const float* __restrict__ top_p, int* members,
                                   const int* __restrict__ slots, int64_t* tallies) {
  const int row = blockIdx.x, count = chunks * CHUNK, slot = slots[row];
  const bool by_count = top_k[slot] > 0, by_mass = top_p[slot] < 1.0f;
  if (!by_count && !by_mass) return;
  const Field field(peaks + row * chunks, chunks, temperature[slot], log_min_p[slot]);
  Tally& tally = tally_of(tallies, row);
  scores += row * count;
  members += row * count;
  const auto mass_of = [&](float score) { return field.mass(score); };

  uint64_t cut = 0;
  Boundary boundary{BINS, 0, 0};
  if (by_count) {
    boundary = find_boundary(tally.counts, top_k[slot], field, scores, count, members);
    cut = last_needed(boundary, scores, members, [](float) { return 1; }) & ~LAST_TOKEN;  // with all its ties
  }
  if (by_mass) {
    const uint64_t kept = block_sums(own_bins(tally.masses, boundary.bin)).total +
                          weight_from(cut, boundary, scores, members, mass_of);
    const uint64_t share = static_cast<uint64_t>(static_cast<double>(kept) * top_p[slot]);
    boundary = find_boundary(tally.masses, max(share, 1ull), field, scores, count, members);
    cut = last_needed(boundary, scores, members, mass_of);
  }
  if (threadIdx.x == 0) tally.cut = cut;
}

// Adds the noise to the tokens that are left, and keeps the best.
KERNEL(race_tokens, THREADS, 4)(const float* __restrict__ scores, const float* __restrict__ peaks,
                                const float* __restrict__ temperature, const float* __restrict__ log_min_p,
                                const int64_t* __restrict__ seed, const int* __restrict__ positions,
                                const int* __restrict__ slots, int64_t* tallies) {
  const int row = blockIdx.y, chunks = gridDim.x, slot = slots[row];
  const Field field(peaks + row * chunks, chunks, temperature[slot], log_min_p[slot]);
  Tally& tally = tally_of(tallies, row);
  const uint64_t cut = tally.cut;
  uint64_t winner = 0;
  for (int token = blockIdx.x * CHUNK + threadIdx.x; token < (blockIdx.x + 1) * CHUNK; token += THREADS) {
    const float score = scores[row * chunks * CHUNK + token];
    if (!field.holds(score) || rank_of(score, token) < cut) continue;
    const float noise = temperature[slot] > 0.0f ? gumbel(seed[slot], positions[row] + 1, token) : 0.0f;
    winner = max(winner, rank_of(score + noise, token));
  }
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    winner = max(winner, __shfl_xor_sync(ALL_LANES, winner, distance));
  }
  if (lane_id() == 0 && winner != 0) atomicMax(&tally.winner, winner);
}

// A warp for each row.
KERNEL(name_winners, WARP, 1)(const float* __restrict__ peaks, int chunks, int64_t* tallies, int* out) {
  const int row = blockIdx.x;
  const bool broken = is_broken(peaks + row * chunks, chunks);
  const uint64_t winner = tally_of(tallies, row).winner;
  if (lane_id() == 0) out[row] = broken ? BROKEN_LOGITS : winner == 0 ? NO_TOKEN_ALLOWED : token_of(winner);
}

// A block of one thread for each sequence, whose rows are adjacent.
KERNEL(accept_drafts, 1, 1)(const int* __restrict__ choices, const int* __restrict__ tokens,
                            const int* __restrict__ positions, const int* __restrict__ slots, int rows, int* accepted,
                            int* anchors, int* anchor_positions, int* anchor_slots) {
  const int sequence = blockIdx.x;
  const auto continues = [&](int row) { return row + 1 < rows && slots[row + 1] == slots[row]; };
  int first = 0;
  for (int earlier = 0; earlier < sequence; ++first) earlier += !continues(first);
  int row = first;
  while (continues(row) && choices[row] == tokens[row + 1] && choices[row + 1] >= 0) ++row;
  accepted[sequence] = row - first;
  anchors[sequence] = max(choices[row], 0);
  anchor_positions[sequence] = positions[row] + 1;
  anchor_slots[sequence] = slots[row];
}
