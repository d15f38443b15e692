// Exact top-k. A radix search finds the k-th best key; then the winners are written in order. Of equal scores the lower
// index wins. Atomics only count, so every rank arrives at the same selection.
//
// A token's items are cut into segments that fit shared memory, a block for each. Whatever is among the best of all is
// among the best of its segment, so the last block to finish chooses among those survivors, which are still in order.
#include "columns.cuh"
#include "last_block.cuh"

constexpr int THREADS = 512;
constexpr int WARPS = THREADS / WARP;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int BINS_PER_THREAD = BINS / THREADS;
constexpr int BATCH = 4;  // loads in flight for each thread
constexpr int STAGING_BATCH = 8;
constexpr int SEGMENT = 8192;

// The winners are the keys above `key`, and the first `ties` equal to it.
struct Threshold {
  uint32_t key;
  int ties;
};

// The sum of `warp_total` over the warps before this one.
DEVICE int earlier_warps(int warp_total) {
  __shared__ alignas(16) int totals[WARPS];
  __syncthreads();
  if (lane_id() == WARP - 1) totals[warp_id()] = warp_total;
  __syncthreads();
  int sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS - 1; ++warp) sum += warp < warp_id() ? totals[warp] : 0;
  return sum;
}

// The histogram is declared outside the template, so that a kernel's two searches share it.
DEVICE int* shared_histogram() {
  __shared__ int histogram[BINS];
  return histogram;
}

template <class Key>
DEVICE Threshold find_threshold(int count, int k, Key key_of) {
  int* histogram = shared_histogram();
  __shared__ Threshold found;
  Threshold threshold{0, k};
#pragma unroll 1
  for (int undecided = 32; undecided > 0 && threshold.ties > 0; undecided -= DIGIT_BITS) {
    const int shift = max(undecided - DIGIT_BITS, 0);
    const uint32_t decided = undecided == 32 ? 0u : ~0u << undecided;
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histogram[bin] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
      uint32_t keys[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) keys[i] = first + i * THREADS < count ? key_of(first + i * THREADS) : 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + i * THREADS < count && (keys[i] & decided) == threshold.key) {
          atomicAdd(&histogram[(keys[i] & ~decided) >> shift], 1);
        }
      }
    }
    __syncthreads();

    // Walks from the highest bin down, until the bins hold as many keys as are still wanted.
    const int highest = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
    int own = 0;
    for (int i = 0; i < BINS_PER_THREAD; ++i) own += histogram[highest - i];
    const int running = lanes_running_sum(own);
    int above = earlier_warps(running) + running - own;
    for (int bin = highest; bin > highest - BINS_PER_THREAD; above += histogram[bin--]) {
      if (above < threshold.ties && threshold.ties <= above + histogram[bin]) {
        // If the whole bin wins, its lower digits do not matter, and the search ends.
        const uint32_t least = threshold.key | static_cast<uint32_t>(bin) << shift;
        const int ties = threshold.ties - above;
        found = ties == histogram[bin] ? Threshold{max(least, 1u) - 1, 0} : Threshold{least, ties};
      }
    }
    __syncthreads();
    threshold = found;
  }
  return threshold;
}

// Writes `label_of` the k best of `count` items to `out`, padded with -1, and their keys to `out_keys`, if given.
// An item whose key is 0 is never chosen.
template <class Key, class Label>
DEVICE void write_best(int count, int k, Key key_of, Label label_of, int* out, uint32_t* out_keys) {
  Threshold threshold = count > k ? find_threshold(count, k, key_of) : Threshold{0, 0};
  if (threshold.key == 0) threshold.ties = 0;

  // Each warp takes a run of items: it counts its winners, and then knows where to write them.
  const int run = ceil_div(count, THREADS) * WARP, start = warp_id() * run, stop = min(start + run, count);
  int above = 0, equal = 0;
#pragma unroll 4
  for (int item = start + lane_id(); item < stop; item += WARP) {
    const uint32_t key = key_of(item);
    above += key > threshold.key;
    equal += key == threshold.key;
  }
  above = earlier_warps(lanes_running_sum(above));
  equal = earlier_warps(lanes_running_sum(equal));

  const uint32_t earlier_lanes = (1u << lane_id()) - 1;
  for (int first = start + lane_id(); first - lane_id() < stop; first += BATCH * WARP) {
    uint32_t keys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) keys[i] = first + i * WARP < stop ? key_of(first + i * WARP) : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const uint32_t lanes_above = __ballot_sync(ALL_LANES, keys[i] > threshold.key);
      const uint32_t lanes_equal = __ballot_sync(ALL_LANES, keys[i] == threshold.key);
      const int equal_before = equal + __popc(lanes_equal & earlier_lanes);
      if (keys[i] > threshold.key || (keys[i] == threshold.key && equal_before < threshold.ties)) {
        out[above + __popc(lanes_above & earlier_lanes) + min(equal_before, threshold.ties)] = first + i * WARP;
      }
      above += __popc(lanes_above);
      equal += __popc(lanes_equal);
    }
  }

  // Labels come from memory. Looked up in the loop above, each would wait for the one before.
  __shared__ int winners;
  if (threadIdx.x == THREADS - 1) winners = above + min(equal, threshold.ties);  // its counts now cover all items
  __syncthreads();
#pragma unroll 1
  for (int place = threadIdx.x; place < k; place += THREADS) {
    const int item = place < winners ? out[place] : -1;
    out[place] = item < 0 ? -1 : label_of(item);
    if (out_keys) out_keys[place] = item < 0 ? 0 : key_of(item);
  }
}

// Brings `count` keys into shared memory. `key_of` should not branch, or its loads would wait for each other.
template <int AT_ONCE, class Key>
DEVICE void stage_keys(uint32_t (&staged)[SEGMENT], int count, Key key_of) {
  static_assert(SEGMENT % (AT_ONCE * THREADS) == 0);  // so a batch's repeats of the last key stay within `staged`
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
    uint32_t keys[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) keys[i] = key_of(min(first + i * THREADS, count - 1));
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) staged[first + i * THREADS] = keys[i];
  }
  __syncthreads();
}

// The grid is (segments, tokens), and `labels` and `keys` are [tokens, segments, k]. Only live segments cost anything.
template <int KEYS_AT_ONCE, class Key, class Label>
DEVICE void choose(int count, int k, Key key_of, Label label_of, int* out, int* labels, uint32_t* keys, int* arrivals) {
  __shared__ uint32_t own_keys[SEGMENT];
  const int first = blockIdx.x * SEGMENT, own = min(count - first, SEGMENT);
  if (first > 0 && own <= 0) return;
  stage_keys<KEYS_AT_ONCE>(own_keys, own, [&](int item) { return key_of(first + item); });
  const int64_t token = blockIdx.y, survivors = token * gridDim.x * k, own_survivors = survivors + blockIdx.x * k;
  const int segments = ceil_div(count, SEGMENT);
  const bool alone = segments <= 1;
  write_best(own, k, [&](int item) { return own_keys[item]; }, [&](int item) { return label_of(first + item); },
             alone ? out + token * k : labels + own_survivors, alone ? nullptr : keys + own_survivors);
  if (alone || !arrives_last(arrivals + token, segments)) return;

  // The search reads each key up to five times, so as many as fit come into shared memory.
  keys += survivors, labels += survivors;
  stage_keys<STAGING_BATCH>(own_keys, min(segments * k, SEGMENT), [&](int item) { return load_fresh(keys + item); });
  write_best(segments * k, k, [&](int item) { return item < SEGMENT ? own_keys[item] : load_fresh(keys + item); },
             [&](int item) { return load_fresh(labels + item); }, out + token * k, nullptr);
}

KERNEL(pick_candidates, THREADS, 2)(const float* __restrict__ scores, int64_t scores_stride,
                                    const int* __restrict__ positions, int ratio, int block_size, int k, int* out,
                                    int* labels, uint32_t* keys, int* arrivals) {
  const int blocks = ceil_div((positions[blockIdx.y] + 1) / ratio, block_size);
  scores += blockIdx.y * scores_stride;
  const auto key_of = [&](int block) {
    if (block == blocks - 1) return ~0u;  // the newest, and the only one that may be partial
    float best = -infinity();
#pragma unroll 8
    for (int i = 0; i < block_size; ++i) best = fmaxf(best, scores[block * block_size + i]);
    return ordered_key(best);
  };
  choose<1>(blocks, k, key_of, [](int block) { return block; }, out, labels, keys, arrivals);
}

KERNEL(select_rows, THREADS, 2)(const float* __restrict__ scores, int64_t scores_stride,
                                const int* __restrict__ positions, int ratio, const int* __restrict__ candidates,
                                int block_count, int block_size, int k, int* out, int* labels, uint32_t* keys,
                                int* arrivals) {
  const Columns columns(positions[blockIdx.y], ratio, candidates, blockIdx.y, block_count, block_size);
  scores += blockIdx.y * scores_stride;
  const auto row_of = [&](int column) { return columns.row_within_bound(column); };
  const auto key_of = [&](int column) { return ordered_key(scores[column]) & (row_of(column) < 0 ? 0u : ~0u); };
  choose<STAGING_BATCH>(columns.bound(), k, key_of, row_of, out, labels, keys, arrivals);
}
