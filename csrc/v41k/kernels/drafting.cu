// The drafter's own ops: the taps, the Markov chain that turns a block's logits into drafts, and their confidence.
// All arithmetic is FP32.
#include "noise.cuh"

constexpr int THREADS = 128;
constexpr int JUDGES = 512;
constexpr int PROPOSAL_HEADER = 2;  // these three as in v41.ops.drafting
constexpr int NO_DRAFT = -1;
constexpr int NO_CONFIDENCE = -100;
constexpr int NO_TOKEN = 0x7fffffff;

struct Candidate {
  float score;
  int token;

  // A NaN beats every other score, so that no reduction loses it.
  DEVICE bool beats(const Candidate& other) const {
    const uint32_t own = score != score ? ~0u : ordered_key(score);
    const uint32_t theirs = other.score != other.score ? ~0u : ordered_key(other.score);
    return own > theirs || (own == theirs && token < other.token);
  }
};

DEVICE Candidate no_candidate() { return {-infinity(), NO_TOKEN}; }

// The block's best candidate, which every thread gets. A kernel may call this only once.
DEVICE Candidate block_best(Candidate best) {
  __shared__ Candidate of_warp[THREADS / WARP];
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    const Candidate other{__shfl_xor_sync(ALL_LANES, best.score, distance),
                          __shfl_xor_sync(ALL_LANES, best.token, distance)};
    if (other.beats(best)) best = other;
  }
  if (lane_id() == 0) of_warp[warp_id()] = best;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP; ++warp) {
    if (of_warp[warp].beats(best)) best = of_warp[warp];
  }
  return best;
}

// The grid is (tokens, tiles of columns).
KERNEL(tap_stream, THREADS, 1)(const float* __restrict__ copies, int width, float* out, int64_t out_stride) {
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  float sum = 0.0f;
#pragma unroll
  for (int copy = 0; copy < STREAMS; ++copy) sum += copies[(token * STREAMS + copy) * width + column];
  out[token * out_stride + column] = sum / STREAMS;
}

// The grid is (tiles of tokens, sequences). A thread scores one token, and each block leaves its best. For the Markov
// term a warp reads its 32 rows of the BF16 `head` together, 16 bytes a lane, so a row of the released drafter is one
// load; lane i keeps the sum of row i.
KERNEL(score_drafts, THREADS, 1)(float* logits, int64_t logits_stride, int count, int first_token,
                                 const uint8_t* __restrict__ head, const float* __restrict__ embedding,
                                 int embedding_stride, int rank, const int* __restrict__ positions, int position_stride,
                                 const int* __restrict__ slots, const int64_t* __restrict__ seeds,
                                 const float* __restrict__ temperatures, float* best_scores, int* best_tokens) {
  const int sequence = blockIdx.y, slot = slots[sequence], position = positions[sequence * position_stride];
  logits += sequence * logits_stride, embedding += sequence * embedding_stride;
  const int row = blockIdx.x * THREADS + threadIdx.x, warp_row = row - lane_id(), vectors = rank / VECTOR;
  float term = 0.0f;
  for (int start = 0; start < vectors; start += WARP) {
    const bool within = start + lane_id() < vectors;
    const int vector = within ? start + lane_id() : 0;
    float e[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) e[i] = embedding[vector * VECTOR + i];
#pragma unroll 8
    for (int owner = 0; owner < WARP; ++owner) {
      const uint4 bits = reinterpret_cast<const uint4*>(head)[min(warp_row + owner, count - 1) * vectors + vector];
      const uint32_t pairs[VECTOR / 2] = {bits.x, bits.y, bits.z, bits.w};
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < VECTOR / 2; ++i) {
        sum = fmaf(__uint_as_float(pairs[i] << 16), e[2 * i], sum);
        sum = fmaf(__uint_as_float(pairs[i] & 0xffff0000u), e[2 * i + 1], sum);
      }
      sum = lanes_sum(within ? sum : 0.0f);
      if (lane_id() == owner) term += sum;
    }
  }

  Candidate own = no_candidate();
  if (row < count) {
    own = {logits[row] += term, first_token + row};
    const float temperature = temperatures[slot];
    if (temperature > 0.0f) own.score = own.score / temperature + gumbel(seeds[slot], position, own.token);
  }
  const Candidate best = block_best(own);
  const int block = sequence * gridDim.x + blockIdx.x;
  if (threadIdx.x == 0) best_scores[block] = best.score, best_tokens[block] = best.token;
}

// A block for each sequence proposes the best of score_drafts' results, with its row of the BF16 `table`.
KERNEL(propose_draft, THREADS, 1)(const float* __restrict__ best_scores, const int* __restrict__ best_tokens,
                                  int blocks, const uint8_t* __restrict__ table, int rank, int first_token,
                                  float* proposal) {
  best_scores += blockIdx.x * blocks, best_tokens += blockIdx.x * blocks;
  proposal += blockIdx.x * (PROPOSAL_HEADER + rank);
  Candidate best = no_candidate();
  for (int block = threadIdx.x; block < blocks; block += THREADS) {
    const Candidate other{best_scores[block], best_tokens[block]};
    if (other.beats(best)) best = other;
  }
  best = block_best(best);
  if (threadIdx.x == 0) proposal[0] = best.score, proposal[1] = best.token;
  const uint16_t* row = reinterpret_cast<const uint16_t*>(table) + (best.token - first_token) * rank;
  for (int column = threadIdx.x; column < rank; column += THREADS) {
    proposal[PROPOSAL_HEADER + column] = __uint_as_float(static_cast<uint32_t>(row[column]) << 16);
  }
}

// A block for each sequence. The ranks hold rising token ids, so ties can be broken by a rank's number.
KERNEL(choose_draft, THREADS, 1)(const float* __restrict__ proposals, int ranks, int rank, int* token,
                                 int token_stride, float* embedding, int embedding_stride) {
  const int width = PROPOSAL_HEADER + rank;
  proposals += blockIdx.x * ranks * width;
  token += blockIdx.x * token_stride, embedding += blockIdx.x * embedding_stride;
  Candidate best = no_candidate();
  for (int proposer = 0; proposer < ranks; ++proposer) {
    const Candidate other{proposals[proposer * width], proposer};
    if (other.beats(best)) best = other;
  }
  const float* proposal = proposals + best.token * width;
  const bool failed = best.score != best.score;
  if (threadIdx.x == 0) *token = failed ? NO_DRAFT : static_cast<int>(proposal[1]);
  for (int column = threadIdx.x; column < rank; column += THREADS) {
    embedding[column] = failed ? best.score : proposal[PROPOSAL_HEADER + column];
  }
}

// A block for each token.
KERNEL(judge_drafts, JUDGES, 1)(const float* __restrict__ copies, const float* __restrict__ pending, int width,
                                const float* __restrict__ embeddings, int rank, const int* __restrict__ drafts,
                                const float* __restrict__ projection, float* hidden, float* confidence) {
  const int token = blockIdx.x;
  float sum = 0.0f;
  for (int column = threadIdx.x; column < width; column += JUDGES) {
    float mixed = 0.0f;
#pragma unroll
    for (int copy = 0; copy < STREAMS; ++copy) {
      mixed = fmaf(pending[token * STREAMS + copy], copies[(token * STREAMS + copy) * width + column], mixed);
    }
    hidden[token * width + column] = mixed;
    sum = fmaf(projection[column], mixed, sum);
  }
  for (int column = threadIdx.x; column < rank; column += JUDGES) {
    sum = fmaf(projection[width + column], embeddings[token * rank + column], sum);
  }
  sum = block_sum<JUDGES>(sum);
  if (threadIdx.x == 0) confidence[token] = drafts[token] == NO_DRAFT || sum != sum ? NO_CONFIDENCE : sum;
}
