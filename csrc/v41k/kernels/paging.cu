// Global rows between the GPU and the host pool, which the kernels reach as mapped memory.
//
// A sequence's i-th page holds the rows of its i-th PAGE_TOKENS positions. A page that the pool lacks, or rows outside
// the GPU's memory, are left alone, and `out_of_bounds` is set.
#include "common.cuh"

constexpr int PAGE_TOKENS = 256;  // as in v41.ops.operands
constexpr int MOVE_THREADS = 256;
constexpr int LOADS_IN_FLIGHT = 4;

constexpr int ROW_BYTES = 288;
constexpr int BLOCK_PICKS = 16;
constexpr int THREADS = 288;
constexpr int ROW_VECTORS = ROW_BYTES / sizeof(uint4);
static_assert(THREADS == BLOCK_PICKS * ROW_VECTORS && BLOCK_PICKS <= WARP);

// As v41.ops.operands.Strip.
struct Strip {
  int64_t offset, capacity, row_bytes, ratio, page_offset;
};

DEVICE int page_at(const int* pages, int index, int sequence_pages, int pool_pages, int* out_of_bounds) {
  const int page = index < sequence_pages ? pages[index] : -1;
  if (page >= 0 && page < pool_pages) return page;
  *out_of_bounds = 1;
  return -1;
}

template <class Unit>
DEVICE void copy_as(uint8_t* to, const uint8_t* from, int bytes) {
  const int count = bytes / sizeof(Unit);
  for (int first = threadIdx.x; first < count; first += LOADS_IN_FLIGHT * MOVE_THREADS) {
    Unit loaded[LOADS_IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (first + i * MOVE_THREADS < count) loaded[i] = reinterpret_cast<const Unit*>(from)[first + i * MOVE_THREADS];
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (first + i * MOVE_THREADS < count) reinterpret_cast<Unit*>(to)[first + i * MOVE_THREADS] = loaded[i];
    }
  }
}

// The grid is (pages from that of `start` on, strips, origins). An origin shifts the positions, and names their slot.
// A ring is whole pages long, so no block's rows wrap.
KERNEL(move_rows, MOVE_THREADS, 4)(uint8_t* memory, int64_t memory_bytes, const int64_t* __restrict__ strips,
                                   int strip_stride, uint8_t* pool, int pool_pages, int64_t page_bytes,
                                   const int* __restrict__ pages, int sequence_pages, int* out_of_bounds, int start,
                                   int stop, const int* __restrict__ origins, const int* __restrict__ slots,
                                   bool outward) {
  if (origins) {
    start += origins[blockIdx.z], stop += origins[blockIdx.z];
    memory += slots[blockIdx.z] * memory_bytes, pages += slots[blockIdx.z] * sequence_pages;
  }
  const Strip strip = *reinterpret_cast<const Strip*>(strips + blockIdx.y * strip_stride);
  const int index = start / PAGE_TOKENS + blockIdx.x, ratio = strip.ratio, row_bytes = strip.row_bytes;
  const int first = max(start, index * PAGE_TOKENS) / ratio;
  const int bytes = (min(stop, (index + 1) * PAGE_TOKENS) / ratio - first) * row_bytes;
  if (bytes <= 0) return;
  const int page = page_at(pages, index, sequence_pages, pool_pages, out_of_bounds);
  const int64_t own = strip.offset + first % static_cast<int>(strip.capacity) * strip.row_bytes;
  if (page < 0 || own + bytes > memory_bytes) {
    *out_of_bounds = 1;
    return;
  }
  uint8_t* in_page = pool + page * page_bytes + strip.page_offset + first % (PAGE_TOKENS / ratio) * row_bytes;
  uint8_t* to = outward ? in_page : memory + own;
  const uint8_t* from = outward ? memory + own : in_page;
  const uint64_t low_bits = reinterpret_cast<uint64_t>(to) | reinterpret_cast<uint64_t>(from) | bytes;
  if (low_bits % sizeof(uint4) == 0) {
    copy_as<uint4>(to, from, bytes);
  } else if (low_bits % sizeof(uint32_t) == 0) {
    copy_as<uint32_t>(to, from, bytes);
  } else {
    copy_as<uint16_t>(to, from, bytes);
  }
}

// The cache of older latents is direct-mapped, and a line's tag is its row's place in the pool. It is filled in one
// launch and read in the next, so no line is read while it is written. Both grids are (tiles of picks, tokens).
constexpr int FILLED_NOW = 0x40000000;  // in a tag between the two launches: the line may not be taken again

struct Pick {
  int row = -1;    // -1 for none
  int place = -1;  // -1 for a row in the hot ring

  DEVICE Pick(int pick, const int* indices, int k, const int* positions, const int* slots, int ratio, int hot_rows,
              const int* pages, int sequence_pages, int pool_pages, int* out_of_bounds) {
    const int token = blockIdx.y, page_rows = PAGE_TOKENS / ratio;
    if (pick < k) row = indices[token * k + pick];
    if (row < 0 || row >= (positions[token] + 1) / ratio - hot_rows) return;
    const int page =
        page_at(pages + slots[token] * sequence_pages, row / page_rows, sequence_pages, pool_pages, out_of_bounds);
    place = page * page_rows + row % page_rows;
    if (page < 0) row = place = -1;
  }
};

DEVICE const uint4* in_pool(const uint8_t* rows, int64_t page_bytes, int ratio, int place) {
  const int page_rows = PAGE_TOKENS / ratio;
  return reinterpret_cast<const uint4*>(rows + place / page_rows * page_bytes + place % page_rows * ROW_BYTES);
}

DEVICE void count_lanes(int64_t* counter, bool counted) {
  const int count = __popc(__ballot_sync(ALL_LANES, counted));
  if (lane_id() == 0 && count > 0) atomicAdd(reinterpret_cast<uint64_t*>(counter), static_cast<uint64_t>(count));
}

// Fills the cache's lines. `lookups` counts the picks, then the rows read from the pool.
KERNEL(fill_latents, THREADS, 2)(const int* __restrict__ indices, int k, const int* __restrict__ positions,
                                 const int* __restrict__ slots, int ratio, int hot_rows, const uint8_t* pool,
                                 int pool_pages, int64_t page_bytes, const int* __restrict__ pages, int sequence_pages,
                                 int* out_of_bounds, int page_offset, uint8_t* cache, int* tags, int lines,
                                 int64_t* lookups) {
  __shared__ int won_places[BLOCK_PICKS], won_lines[BLOCK_PICKS];
  if (warp_id() == 0) {
    const Pick pick(lane_id() < BLOCK_PICKS ? blockIdx.x * BLOCK_PICKS + lane_id() : k, indices, k, positions, slots,
                    ratio, hot_rows, pages, sequence_pages, pool_pages, out_of_bounds);
    bool won = false;
    if (pick.place >= 0) {
      int* tag = tags + pick.row % lines;
      const int held = *static_cast<volatile int*>(tag);
      won = held != pick.place && held < FILLED_NOW && atomicCAS(tag, held, pick.place | FILLED_NOW) == held;
    }
    if (lane_id() < BLOCK_PICKS) won_places[lane_id()] = won ? pick.place : -1, won_lines[lane_id()] = pick.row % lines;
    count_lanes(lookups, pick.row >= 0);
    count_lanes(lookups + 1, won);
  }
  __syncthreads();
  const int own = threadIdx.x / ROW_VECTORS, vector = threadIdx.x % ROW_VECTORS;
  if (won_places[own] < 0) return;
  reinterpret_cast<uint4*>(cache)[static_cast<int64_t>(won_lines[own]) * ROW_VECTORS + vector] =
      in_pool(pool + page_offset, page_bytes, ratio, won_places[own])[vector];
}

// Gathers from the hot ring and the cache. A row that lost its line to another is read from the pool.
KERNEL(gather_latents, THREADS, 2)(const int* __restrict__ indices, int k, const int* __restrict__ positions,
                                   const int* __restrict__ slots, int ratio, int hot_rows, const uint8_t* pool,
                                   int pool_pages, int64_t page_bytes, const int* __restrict__ pages,
                                   int sequence_pages, int* out_of_bounds, int page_offset, const uint8_t* cache,
                                   int* tags, int lines, int64_t* lookups, const uint8_t* __restrict__ ring,
                                   int64_t slot_stride, int capacity, uint8_t* out) {
  const int own = blockIdx.x * BLOCK_PICKS + threadIdx.x / ROW_VECTORS, vector = threadIdx.x % ROW_VECTORS;
  const Pick pick(own, indices, k, positions, slots, ratio, hot_rows, pages, sequence_pages, pool_pages, out_of_bounds);
  const uint4* from = nullptr;
  bool unplaced = false;
  if (pick.place >= 0) {
    volatile int* tag = tags + pick.row % lines;
    unplaced = (*tag & ~FILLED_NOW) != pick.place;
    if (!unplaced && vector == 0) *tag = pick.place;
    from = unplaced ? in_pool(pool + page_offset, page_bytes, ratio, pick.place)
                    : reinterpret_cast<const uint4*>(cache + static_cast<int64_t>(pick.row % lines) * ROW_BYTES);
  } else if (pick.row >= 0) {
    const int64_t place = slots[blockIdx.y] * slot_stride + static_cast<int64_t>(pick.row % capacity) * ROW_BYTES;
    from = reinterpret_cast<const uint4*>(ring + place);
  }
  count_lanes(lookups + 1, unplaced && vector == 0);
  if (from) reinterpret_cast<uint4*>(out)[(blockIdx.y * k + own) * ROW_VECTORS + vector] = from[vector];
}
