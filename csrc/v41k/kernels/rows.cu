// What turns a projection into a query or a cached row: norm, RoPE, rounding, and the compressor's pooling.
#include "packing.cuh"
#include "rope.cuh"

constexpr int THREADS = 256;
constexpr int WARP_COLUMNS = 64;  // a warp rotates and rounds a pair in each lane
constexpr int BLOCK_COLUMNS = 512;
static_assert(BLOCK_COLUMNS == 2 * THREADS);

// RMS norm of a row. The first columns' weights come from DRAM, so they are loaded with x, and not after the sum.
DEVICE void normalise_row(const float* x, const float* norm, int width, float eps, half* out) {
  constexpr int HELD = 2;
  const float4 *values = reinterpret_cast<const float4*>(x), *weights = reinterpret_cast<const float4*>(norm);
  const int vectors = width / 4, beyond = threadIdx.x + HELD * THREADS;
  float4 held[HELD] = {}, held_weights[HELD] = {};
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (const int own = threadIdx.x + i * THREADS; own < vectors) held[i] = values[own], held_weights[i] = weights[own];
  }
  float squares = 0.0f;
  const auto add = [&](float4 v) { squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares)))); };
  const auto weighted = [](float4 v, float4 w) { return make_float4(w.x * v.x, w.y * v.y, w.z * v.z, w.w * v.w); };
#pragma unroll
  for (int i = 0; i < HELD; ++i) add(held[i]), held[i] = weighted(held[i], held_weights[i]);
#pragma unroll 4
  for (int own = beyond; own < vectors; own += THREADS) add(values[own]);

  const float reciprocal = 1.0f / rms(block_sum<THREADS>(squares), width, eps);
  const auto store = [&](int own, float4 v) {
    store_pair(out + 4 * own, make_float2(v.x * reciprocal, v.y * reciprocal));
    store_pair(out + 4 * own + 2, make_float2(v.z * reciprocal, v.w * reciprocal));
  };
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (const int own = threadIdx.x + i * THREADS; own < vectors) store(own, held[i]);
  }
#pragma unroll 4
  for (int own = beyond; own < vectors; own += THREADS) store(own, weighted(values[own], weights[own]));
}

// A block for each token.
KERNEL(rms_norm, THREADS, 1)(const float* __restrict__ x, const float* __restrict__ norm, int width, float eps,
                             half* __restrict__ out) {
  const int64_t start = static_cast<int64_t>(blockIdx.x) * width;
  normalise_row(x + start, norm, width, eps, out + start);
}

// The grid is (tokens, tiles of a token's heads x width values).
KERNEL(rotate, THREADS, 1)(const float* __restrict__ x, const int* __restrict__ positions,
                           const float* __restrict__ frequencies, int pairs, int heads, int width, int rounding,
                           half* out) {
  const int column = blockIdx.y * BLOCK_COLUMNS + 2 * threadIdx.x;
  if (column >= heads * width) return;  // whole warps leave together
  const int64_t place = static_cast<int64_t>(blockIdx.x) * heads * width + column;
  const float2 v = load_pair(x + place);
  const Rotation rotation(positions[blockIdx.x], frequency_at(frequencies, pairs, column % width, width));
  store_pair(out + place, apply_rounding(rotation(v), rounding));
}

// The grid is (tokens, 1 or 2), with a pair of entries for each thread. A token's second block does an rms_norm of
// `other`. One kernel serves both kinds of cache, so that they hold the same values to the bit.
KERNEL(store_rows, THREADS, 1)(const float* __restrict__ x, const float* __restrict__ norm, int width, float eps,
                               const int* __restrict__ positions, const int* __restrict__ slots, int ratio,
                               const float* __restrict__ frequencies, int pairs, int rounding, void* cache,
                               bool packed, int row_bytes, int64_t slot_bytes, int capacity,
                               const float* __restrict__ other, const float* __restrict__ other_norm, int other_width,
                               half* __restrict__ other_out) {
  const int64_t token = blockIdx.x;
  if (blockIdx.y == 1) {
    normalise_row(other + token * other_width, other_norm, other_width, eps, other_out + token * other_width);
    return;
  }
  const bool within = 2 * threadIdx.x < width;  // the same for a whole warp
  const int column = within ? 2 * threadIdx.x : 0;
  const float frequency = frequency_at(frequencies, pairs, column, width);
  const float2 v = load_pair(x + token * width + column), w = load_pair(norm + column);
  const int slot = slots[token], position = positions[token], group = position / ratio;
  uint8_t* row = static_cast<uint8_t*>(cache) + slot * slot_bytes;
  row += static_cast<int64_t>(group % capacity) * row_bytes;
  const Rotation rotation(group * ratio, frequency);
  const float size = rms(block_sum<THREADS>(within ? fmaf(v.y, v.y, __fmul_rn(v.x, v.x)) : 0.0f), width, eps);
  if (!within || (position + 1) % ratio != 0) return;
  const float2 turned = rotation(make_float2(w.x * (v.x / size), w.y * (v.y / size)));
  if (packed) {
    store_packed(row, width, column, turned, rounding);
  } else {
    store_pair(reinterpret_cast<half*>(row) + column, apply_rounding(turned, rounding));
  }
}

DEVICE int64_t waiting_place(int slot, int position, int capacity, int width) {
  return (static_cast<int64_t>(slot) * capacity + position % capacity) * 2 * width;
}

DEVICE void keep(const float* values, const float* gates, int width, float* entry) {
  for (int column = threadIdx.x; column < width; column += THREADS) {
    entry[column] = values[column];
    entry[width + column] = gates[column];
  }
}

// A block for each token. A pass that is shorter than the ring cannot reach round to an entry that it reads, so it
// `keeps` its tokens too.
KERNEL(pool_pairs, THREADS, 1)(const float* __restrict__ values, const float* __restrict__ gates, int width,
                               const int* __restrict__ positions, const int* __restrict__ slots, float* waiting,
                               int capacity, bool keeps, float* out) {
  const int token = blockIdx.x, position = positions[token];
  const int64_t own = static_cast<int64_t>(token) * width;
  if (keeps) keep(values + own, gates + own, width, waiting + waiting_place(slots[token], position, capacity, width));
  if (position % 2 == 0) {
    for (int column = threadIdx.x; column < width; column += THREADS) out[own + column] = values[own + column];
    return;
  }
  const bool in_pass = token > 0 && slots[token - 1] == slots[token];
  const float* earlier = waiting + waiting_place(slots[token], position - 1, capacity, width);
  const float* partner_values = in_pass ? values + own - width : earlier;
  const float* partner_gates = in_pass ? gates + own - width : earlier + width;
  for (int column = threadIdx.x; column < width; column += THREADS) {
    const float share = sigmoid(partner_gates[column] - gates[own + column]);
    out[own + column] = fmaf(share, partner_values[column], __fmul_rn(1.0f - share, values[own + column]));
  }
}

// Stores the waiting tokens of a longer pass. It runs after pool_pairs, as it overwrites the entry that the pass's
// first token reads.
KERNEL(keep_waiting, THREADS, 1)(const float* __restrict__ values, const float* __restrict__ gates, int width,
                                 const int* __restrict__ positions, const int* __restrict__ slots, float* waiting,
                                 int capacity) {
  const int token = blockIdx.x;
  if (token + capacity < gridDim.x && slots[token + capacity] == slots[token]) return;
  const int64_t own = static_cast<int64_t>(token) * width;
  keep(values + own, gates + own, width, waiting + waiting_place(slots[token], positions[token], capacity, width));
}
