// The residual stream: four FP32 copies [tokens, 4, width], with a pending mix [tokens, 4]. All arithmetic is FP32.
#include "last_block.cuh"

constexpr int THREADS = 256;
constexpr int COEFFICIENTS = 24;  // pre, post, then M by source

// A block of mix_stream takes a segment of columns, a few tokens in each step. For a token, each of its warps leaves
// the products with its own rows of fn, and then its part of two sums of squares.
constexpr int SEGMENT = 128;
constexpr int STEP_TOKENS = 4;
constexpr int SEGMENT_SUMS = 32;
constexpr int SEGMENT_WARPS = SEGMENT / WARP, WARP_SUMS = SEGMENT_SUMS / SEGMENT_WARPS;
constexpr int WARP_ROWS = COEFFICIENTS / SEGMENT_WARPS, FLAT_SQUARES = WARP_ROWS, COLLAPSED_SQUARES = WARP_ROWS + 1;
static_assert(STEP_TOKENS == SEGMENT_WARPS && STEP_TOKENS * WARP_SUMS == WARP && WARP_SUMS == WARP_ROWS + 2);

DEVICE float collapse(const float (&x)[STREAMS], const float* pending) {
  return fmaf(pending[3], x[3], fmaf(pending[2], x[2], fmaf(pending[1], x[1], __fmul_rn(pending[0], x[0]))));
}

DEVICE void load_column(const float* copies, int64_t token, int width, int column, float (&x)[STREAMS]) {
#pragma unroll
  for (int copy = 0; copy < STREAMS; ++copy) {
    x[copy] = column < width ? copies[(token * STREAMS + copy) * width + column] : 0.0f;
  }
}

// Mixes one column's copies and adds `y`. Two kernels call this, and must agree to the bit.
DEVICE void update_column(float (&x)[STREAMS], float y, const float* coefficients) {
  const float4* vectors = reinterpret_cast<const float4*>(coefficients);
  const float4 post = vectors[1];
  float4 sum = make_float4(__fmul_rn(post.x, y), __fmul_rn(post.y, y), __fmul_rn(post.z, y), __fmul_rn(post.w, y));
#pragma unroll
  for (int source = 0; source < STREAMS; ++source) {
    const float4 m = vectors[2 + source];
    const float v = x[source];
    sum = make_float4(fmaf(m.x, v, sum.x), fmaf(m.y, v, sum.y), fmaf(m.z, v, sum.z), fmaf(m.w, v, sum.w));
  }
  x[0] = sum.x, x[1] = sum.y, x[2] = sum.z, x[3] = sum.w;
}

DEVICE void store_column(float* copies, int64_t token, int width, int column, const float (&x)[STREAMS]) {
#pragma unroll
  for (int copy = 0; copy < STREAMS; ++copy) copies[(token * STREAMS + copy) * width + column] = x[copy];
}

// Leaves lane i with the warp's total of sums[i]. Each exchange halves what a lane holds: 31 shuffles instead of 160.
template <int KEPT = WARP / 2>
DEVICE float transposed_sum(float (&sums)[WARP]) {
  const bool upper = lane_id() & KEPT;
#pragma unroll
  for (int i = 0; i < KEPT; ++i) {
    const float given = upper ? sums[i] : sums[i + KEPT];
    sums[i] = (upper ? sums[i + KEPT] : sums[i]) + __shfl_xor_sync(ALL_LANES, given, KEPT);
  }
  if constexpr (KEPT > 1) return transposed_sum<KEPT / 2>(sums);
  return sums[0];
}

KERNEL(expand_stream, THREADS, 1)(const float* __restrict__ embedding, int width, float* copies, float* pending) {
  const int64_t token = blockIdx.x;
  for (int column = threadIdx.x; column < width; column += THREADS) {
    const float value = embedding[token * width + column];
    for (int copy = 0; copy < STREAMS; ++copy) copies[(token * STREAMS + copy) * width + column] = value;
  }
  if (threadIdx.x < STREAMS) pending[token * STREAMS + threadIdx.x] = threadIdx.x == 0 ? 1.0f : 0.0f;
}

// __fdividef(1, v) without its scaling of subnormals, which no divisor here is.
DEVICE float quick_reciprocal(float v) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
#else
  return 1.0f / v;
#endif
}

// Sinkhorn's iteration. M is `softened`, a softmax plus eta, with row a divided by rows[a] and column b by columns[b].
// So a turn changes only four divisors. One thread does it all: the chain is serial, and shuffles would lengthen it.
DEVICE void sinkhorn(const float* softened, int iterations, float eta, float* m) {
  float k[STREAMS][STREAMS], rows[STREAMS], columns[STREAMS], shares[STREAMS];
#pragma unroll
  for (int a = 0; a < STREAMS; ++a) {
    rows[a] = columns[a] = 1.0f;
#pragma unroll
    for (int b = 0; b < STREAMS; ++b) k[a][b] = softened[a * STREAMS + b];
  }
  const auto turn = [&](float (&own)[STREAMS], const float (&other)[STREAMS], bool of_rows) {
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) shares[j] = quick_reciprocal(other[j]);
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      own[i] = __fmul_rn(own[i], eta);
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) own[i] = fmaf(of_rows ? k[i][j] : k[j][i], shares[j], own[i]);
    }
  };
  turn(columns, rows, false);
#pragma unroll 1
  for (int i = 1; i < iterations; ++i) {
    turn(rows, columns, true);
    turn(columns, rows, false);
  }
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; ++i) {
    m[i] = __fdividef(__fmul_rn(k[i / STREAMS][i % STREAMS], shares[i / STREAMS]), columns[i % STREAMS]);
  }
}

// What turns the segments' sums into a sublayer's input and coefficients.
struct Finish {
  const float *segment_sums, *weighted;  // `weighted` is the input before its division by the rms
  int segments, width;
  float eps;
  int iterations;
  float eta;
  half* x;
  float* coefficients;

  // What a normalising thread holds of `weighted`.
  static constexpr int BATCH_VECTORS = 14, WORKERS = SEGMENT - WARP;
  struct Batch {
    float4 vectors[BATCH_VECTORS];
  };

  // The coefficient behind a lane's sum, if that is a product.
  DEVICE static int own_row() { return lane_id() / WARP_SUMS * WARP_ROWS + min(lane_id() % WARP_SUMS, WARP_ROWS - 1); }

  DEVICE static float2 own_scale_and_base(const float* scale, const float* base) {
    return make_float2(scale[min(own_row() / STREAMS, 2)], base[own_row()]);
  }

  // A block of SEGMENT threads takes up to STEP_TOKENS tokens. Warp 0 runs Sinkhorn while the others normalise.
  DEVICE void operator()(int64_t first, int count, float2 scale_and_base) const {
    __shared__ float softened[STEP_TOKENS][STREAMS * STREAMS], reciprocals[STEP_TOKENS];
    const float total = own_total(first + min(warp_id(), count - 1));
    Batch batch = {};
    if (warp_id() > 0) batch = load_batch(first, 0);  // it arrives while the reciprocals are worked out
    if (warp_id() < count) {
      float squares = total + __shfl_xor_sync(ALL_LANES, total, WARP_SUMS);
      squares += __shfl_xor_sync(ALL_LANES, squares, 2 * WARP_SUMS);
      const bool is_flat = lane_id() == FLAT_SQUARES;
      const float reciprocal = 1.0f / rms(squares, is_flat ? STREAMS * width : width, eps);
      if (lane_id() == COLLAPSED_SQUARES) reciprocals[warp_id()] = reciprocal;
      const float z = __fmul_rn(total, __shfl_sync(ALL_LANES, reciprocal, FLAT_SQUARES));
      const float by_lane = fmaf(scale_and_base.x, z, scale_and_base.y);

      // Now lane 4a + b gets the logit of M[a][b], and the eight lanes from 16 on those of pre and post.
      const int row = (lane_id() + 2 * STREAMS) % COEFFICIENTS;
      const float logit = __shfl_sync(ALL_LANES, by_lane, row / WARP_ROWS * WARP_SUMS + row % WARP_ROWS);
      const float peak = lanes_max(logit, STREAMS), weight = expf(row < 2 * STREAMS ? -logit : logit - peak);
      const float weights = lanes_sum(weight, STREAMS);
      const float share = (row < 2 * STREAMS ? 1.0f : weight) / (row < 2 * STREAMS ? 1.0f + weight : weights);
      if (lane_id() < STREAMS * STREAMS) softened[warp_id()][lane_id()] = share + eta;
      if (row < 2 * STREAMS) {
        coefficients[(first + warp_id()) * COEFFICIENTS + row] = row < STREAMS ? share + eta : 2.0f * share;
      }
    }
    __syncthreads();
    if (warp_id() > 0) {
      normalise(first, count, reciprocals, batch);
    } else if (lane_id() < count) {
      sinkhorn(softened[lane_id()], iterations, eta, coefficients + (first + lane_id()) * COEFFICIENTS + 2 * STREAMS);
    }
  }

  // Sums this lane's value over the segments. A batch, here and in `normalise`, covers the released model's whole
  // row, so it takes one trip to memory.
  DEVICE float own_total(int64_t token) const {
    constexpr int BATCH = 40;
    float total = 0.0f;
#pragma unroll 1
    for (int start = 0; start < segments; start += BATCH) {
      const float* own = segment_sums + (token * segments + start) * SEGMENT_SUMS + lane_id();
      float sums[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) sums[i] = start + i < segments ? load_fresh(own + i * SEGMENT_SUMS) : 0.0f;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) total += sums[i];
    }
    return total;
  }

  DEVICE Batch load_batch(int64_t token, int start) const {
    const int own = start + threadIdx.x - WARP, left = width / 4 - own;
    const float4* from = reinterpret_cast<const float4*>(weighted + token * width) + own;
    Batch batch = {};
#pragma unroll
    for (int i = 0; i < BATCH_VECTORS; ++i) {
      if (i * WORKERS < left) batch.vectors[i] = load_fresh(from + i * WORKERS);
    }
    return batch;
  }

  // `batch` is the first token's first.
  DEVICE void normalise(int64_t first, int count, const float* reciprocals, Batch batch) const {
#pragma unroll 1
    for (int token = 0, start = 0;; batch = load_batch(first + token, start)) {
      const float reciprocal = reciprocals[token];
      const int own = start + threadIdx.x - WARP, left = width / 4 - own;
      uint2* to = reinterpret_cast<uint2*>(x + (first + token) * width) + own;
#pragma unroll
      for (int i = 0; i < BATCH_VECTORS; ++i) {
        const float4 v = batch.vectors[i];
        const half2 low = __floats2half2_rn(v.x * reciprocal, v.y * reciprocal);
        const half2 high = __floats2half2_rn(v.z * reciprocal, v.w * reciprocal);
        if (i * WORKERS < left) to[i * WORKERS] = make_uint2(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high));
      }
      start += BATCH_VECTORS * WORKERS;
      if (start >= width / 4) ++token, start = 0;
      if (token == count) return;
    }
  }
};

// What a thread loads for one step: its column of each token, and a coefficient of its warp's token.
struct StepLoads {
  float x[STEP_TOKENS][STREAMS], y[STEP_TOKENS], coefficient;
};

// Computes a sublayer's input and coefficients in one read of the stream. Given `y`, it first adds the output of the
// sublayer before, whose `coefficients` it replaces. The grid is (segments, tiles of tokens). A thread updates one
// column of the four copies, and passes it through shared memory to the warps, each of which keeps six rows of fn in
// registers for the whole tile.
//
// Given `arrivals`, a tile is one step and its last block finishes it. A prefill's tiles are long, and one block would
// keep the card waiting, so finish_mix follows instead.
KERNEL(mix_stream, SEGMENT, 2)(float* copies, float* pending, const float* __restrict__ y,
                               const float* __restrict__ fn, const float* __restrict__ base,
                               const float* __restrict__ scale, const float* __restrict__ norm, int tokens,
                               int tile_tokens, int width, float eps, int iterations, float eta, float* weighted,
                               float* segment_sums, int* arrivals, half* x, float* coefficients) {
  __shared__ alignas(16) float staged[STEP_TOKENS][STREAMS][SEGMENT], mixes[STEP_TOKENS][WARP];
  __shared__ float2 scales_and_bases[SEGMENT];
  const int column = blockIdx.x * SEGMENT + threadIdx.x, lane = lane_id();
  const int start = blockIdx.y * tile_tokens, stop = min(start + tile_tokens, tokens);

  const auto load_step = [&](int64_t first) {
    StepLoads loads = {};
#pragma unroll
    for (int i = 0; i < STEP_TOKENS; ++i) {
      if (first + i >= stop || column >= width) continue;
      load_column(copies, first + i, width, column, loads.x[i]);
      if (y) loads.y[i] = y[(first + i) * width + column];
    }
    const int known = y ? COEFFICIENTS : STREAMS;  // either way the first four are the mix to collapse with
    const int64_t token = first + warp_id();
    if (token < stop && lane < known) loads.coefficient = (y ? coefficients : pending)[token * known + lane];
    return loads;
  };

  float4 weights[WARP_ROWS][STREAMS] = {};
  if (const int own = blockIdx.x * SEGMENT + 4 * lane; own < width) {
#pragma unroll
    for (int i = 0; i < WARP_ROWS * STREAMS; ++i) {
      const float* row = fn + (warp_id() * WARP_ROWS * STREAMS + i) * width;
      weights[i / STREAMS][i % STREAMS] = *reinterpret_cast<const float4*>(row + own);
    }
  }
  const float own_norm = column < width ? norm[column] : 0.0f;
  StepLoads next = load_step(start);
  scales_and_bases[threadIdx.x] = Finish::own_scale_and_base(scale, base);  // overlaps with the loads above

#pragma unroll 1
  for (int64_t first = start; first < stop; first += STEP_TOKENS) {
    StepLoads step = next;
    mixes[warp_id()][lane] = step.coefficient;
    if (y && blockIdx.x == 0 && lane < STREAMS && first + warp_id() < stop) {
      pending[(first + warp_id()) * STREAMS + lane] = step.coefficient;
    }
    if (first + STEP_TOKENS < stop) next = load_step(first + STEP_TOKENS);
    __syncthreads();

    float sums[WARP] = {};
#pragma unroll
    for (int i = 0; i < STEP_TOKENS; ++i) {
      if (y) update_column(step.x[i], step.y[i], mixes[i]);
      const float mixed = collapse(step.x[i], mixes[i]);
      if (first + i < stop && column < width) {
        if (y) store_column(copies, first + i, width, column, step.x[i]);
        weighted[(first + i) * width + column] = own_norm * mixed;
      }
#pragma unroll
      for (int copy = 0; copy < STREAMS; ++copy) staged[i][copy][threadIdx.x] = step.x[i][copy];
      sums[i * WARP_SUMS + FLAT_SQUARES] = collapse(step.x[i], step.x[i]);
      sums[i * WARP_SUMS + COLLAPSED_SQUARES] = __fmul_rn(mixed, mixed);
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < STEP_TOKENS * STREAMS; ++i) {
      const float4 v = reinterpret_cast<const float4*>(staged[i / STREAMS][i % STREAMS])[lane];
#pragma unroll
      for (int row = 0; row < WARP_ROWS; ++row) {
        const float4 w = weights[row][i % STREAMS];
        float& sum = sums[i / STREAMS * WARP_SUMS + row];
        sum = fmaf(w.w, v.w, fmaf(w.z, v.z, fmaf(w.y, v.y, fmaf(w.x, v.x, sum))));
      }
    }
    const float total = transposed_sum(sums);
    if (const int64_t token = first + lane / WARP_SUMS; token < stop) {
      segment_sums[(token * gridDim.x + blockIdx.x) * SEGMENT_SUMS + warp_id() * WARP_SUMS + lane % WARP_SUMS] = total;
    }
  }

  if (!arrivals || !arrives_last(arrivals + blockIdx.y, gridDim.x)) return;
  const Finish finish{segment_sums, weighted, static_cast<int>(gridDim.x), width, eps, iterations, eta, x,
                      coefficients};
  finish(start, stop - start, scales_and_bases[threadIdx.x]);
}

// A block for each STEP_TOKENS tokens.
KERNEL(finish_mix, SEGMENT, 4)(const float* __restrict__ segment_sums, int segments,
                               const float* __restrict__ weighted, const float* __restrict__ base,
                               const float* __restrict__ scale, int tokens, int width, float eps, int iterations,
                               float eta, half* x, float* coefficients) {
  const int first = blockIdx.x * STEP_TOKENS;
  const Finish finish{segment_sums, weighted, segments, width, eps, iterations, eta, x, coefficients};
  finish(first, min(STEP_TOKENS, tokens - first), Finish::own_scale_and_base(scale, base));
}

// The grid is (tokens, tiles of columns).
KERNEL(update_stream, THREADS, 1)(float* __restrict__ copies, float* __restrict__ pending, const float* __restrict__ y,
                                  const float* __restrict__ coefficients, int width) {
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  float x[STREAMS];
  load_column(copies, token, width, column, x);
  update_column(x, y[token * width + column], coefficients + token * COEFFICIENTS);
  store_column(copies, token, width, column, x);
  if (column < STREAMS) pending[token * STREAMS + column] = coefficients[token * COEFFICIENTS + column];
}

// A block for each token, with four columns for a thread in each turn.
KERNEL(collapse_stream, THREADS, 1)(const float* __restrict__ copies, const float* __restrict__ pending,
                                    const float* __restrict__ norm, int width, float eps, half* __restrict__ out) {
  const int64_t token = blockIdx.x;
  const auto mixed = [&](int column) {
    float x[4][STREAMS];
#pragma unroll
    for (int copy = 0; copy < STREAMS; ++copy) {
      const float4 v = *reinterpret_cast<const float4*>(copies + (token * STREAMS + copy) * width + column);
      x[0][copy] = v.x, x[1][copy] = v.y, x[2][copy] = v.z, x[3][copy] = v.w;
    }
    const float* m = pending + token * STREAMS;
    return make_float4(collapse(x[0], m), collapse(x[1], m), collapse(x[2], m), collapse(x[3], m));
  };
  float squares = 0.0f;
#pragma unroll 5
  for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
    const float4 v = mixed(column);
    squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
  }
  const float reciprocal = 1.0f / rms(block_sum<THREADS>(squares), width, eps);
#pragma unroll 5
  for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
    const float4 v = mixed(column), w = *reinterpret_cast<const float4*>(norm + column);
    half2* pairs = reinterpret_cast<half2*>(out + token * width + column);
    pairs[0] = __floats2half2_rn(w.x * (v.x * reciprocal), w.y * (v.y * reciprocal));
    pairs[1] = __floats2half2_rn(w.z * (v.z * reciprocal), w.w * (v.w * reciprocal));
  }
}

// The grid is (tokens, copies). A token's row of `keys_and_value` is a key for each copy, then the value.
KERNEL(engram_update, THREADS, 1)(float* __restrict__ copies, const float* __restrict__ keys_and_value,
                                  const float* __restrict__ gate, int width, float eps) {
  const int64_t token = blockIdx.x;
  float* x = copies + (token * STREAMS + blockIdx.y) * width;
  const float* key = keys_and_value + (token * (STREAMS + 1) + blockIdx.y) * width;
  const float* value = keys_and_value + (token * (STREAMS + 1) + STREAMS) * width;
  gate += blockIdx.y * width;

  float product = 0.0f, x_squares = 0.0f, key_squares = 0.0f;
#pragma unroll 4
  for (int column = threadIdx.x; column < width; column += THREADS) {
    product += x[column] * gate[column] * key[column];
    x_squares += x[column] * x[column];
    key_squares += key[column] * key[column];
  }
  product = block_sum<THREADS>(product);
  x_squares = block_sum<THREADS>(x_squares);
  key_squares = block_sum<THREADS>(key_squares);
  const float match = product / (rms(x_squares, width, eps) * rms(key_squares, width, eps) * sqrtf(width));
  const float root = sqrtf(fmaxf(fabsf(match), 1e-6f)), share = sigmoid(match < 0.0f ? -root : root);
#pragma unroll 4
  for (int column = threadIdx.x; column < width; column += THREADS) x[column] += share * value[column];
}
