// One tile of an expert's weight rows times the 8-bit activations of a few picks, by dp4a.
//
// A run of LANES lanes walks LANE_ROWS weight rows together, a group each. Weights go from memory to registers, where
// they are unpacked once for all the picks, so the loop has no barrier and stores nothing. A pick's result depends on
// LANES, but not on the other picks, on its place among them, or on the tile's other parameters.
#pragma once

#include "counted.cuh"
#include "quantized_row.cuh"
#include "swiglu.cuh"

constexpr int QUANTIZED_THREADS = 256;
constexpr int LANE_ROWS = 4;

// The formats that unpack in the fewest registers, so that a kernel can afford more blocks or more rows at once.
template <class Format>
constexpr bool LEAN = false;
template <> constexpr bool LEAN<IQ1_S> = true;
template <> constexpr bool LEAN<IQ1_M> = true;
template <> constexpr bool LEAN<IQ2_XXS> = true;
template <> constexpr bool LEAN<IQ2_XS> = true;

// Summing onto the bits of 1.5 x 2^23 gives a float that is off by exactly that much, which saves a slow conversion.
constexpr int BIAS_BITS = 0x4b400000;

DEVICE int add_dot16(int sum, const uint32_t* codes, const int4& x) {
  sum = __dp4a(static_cast<int>(codes[0]), x.x, sum);
  sum = __dp4a(static_cast<int>(codes[1]), x.y, sum);
  sum = __dp4a(static_cast<int>(codes[2]), x.z, sum);
  return __dp4a(static_cast<int>(codes[3]), x.w, sum);
}

// A group that is ready for dot products. They use fmaf, so that every unrolled copy rounds alike.
template <class Format, bool INTEGER = Format::INTEGER>
struct DecodedGroup {
  Unpacked weights;
  float unbias;  // takes the scaled biases out of a sum, with an error far below that of the 8-bit activations

  DEVICE void decode(const typename Format::Raw& raw, int group, const uint32_t* codebook) {
    weights = Format::unpack(raw, group, codebook);
    const float scales = Format::SCALES == 1 ? weights.scales[0] : __fadd_rn(weights.scales[0], weights.scales[1]);
    unbias = __fmul_rn(scales, -__int_as_float(BIAS_BITS));
  }

  DEVICE float dot(const int4& first, const int4& second) const {
    float sum = unbias;
    int biased = add_dot16(BIAS_BITS, weights.codes, first);
    if constexpr (Format::SCALES == 2) sum = fmaf(weights.scales[0], __int_as_float(biased), sum), biased = BIAS_BITS;
    sum = fmaf(weights.scales[1], __int_as_float(add_dot16(biased, weights.codes + 4, second)), sum);
    if constexpr (Format::HAS_OFFSET) {
      const uint32_t ones[4] = {0x01010101u, 0x01010101u, 0x01010101u, 0x01010101u};
      const int x_sum = add_dot16(add_dot16(BIAS_BITS, ones, first), ones, second);
      sum = fmaf(-weights.offset, __int_as_float(x_sum) - __int_as_float(BIAS_BITS), sum);
    }
    return sum;
  }
};

template <class Format>
struct DecodedGroup<Format, false> {
  typename Format::Raw weights;

  DEVICE void decode(const typename Format::Raw& raw, int, const uint32_t*) { weights = raw; }

  DEVICE float dot(const int4& first, const int4& second) const {
    const int words[GROUP_WORDS] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      sum = fmaf(Format::value(weights, i), static_cast<int8_t>(byte_of(words[i / 4], i % 4)), sum);
    }
    return sum;
  }
};

// If `codes` and `scales` are given, they are all of x as `quantize_rows` left it. Otherwise each block rounds the rows
// that it needs, to the same bits.
struct Activations {
  TileInput input;
  const int8_t* codes;
  const float* scales;
};

// The picks that a block multiplies. Lane i of every warp holds the rows of pick i.
struct BlockPicks {
  int count, x_row, out_row;
};

struct ExpertMatrix {
  const uint8_t* data;
  int rows, columns;
  const uint32_t* codebook;
};

// An output says which row of the matrix is row i of the four from `first` on, and stores the sums of rows i and i + 2.
// This one is for `gate` stacked on `up`. A lane has the same two rows of both, so it can apply the activation.
struct GatedOutput {
  half* out;
  float limit;

  static DEVICE int row(int first, int i, int rows) {
    return min(first / 2 + i % 2, rows / 2 - 1) + i / 2 * (rows / 2);
  }

  DEVICE void store(int out_row, int first, int i, int rows, float gate, float up) const {
    if (first / 2 + i < rows / 2) out[out_row * (rows / 2) + first / 2 + i] = swiglu(gate, up, limit);
  }
};

struct PlainOutput {
  float* out;

  static DEVICE int row(int first, int i, int rows) { return min(first + i, rows - 1); }

  DEVICE void store(int out_row, int first, int i, int rows, float sum, float two_rows_on) const {
    if (first + i < rows) out[out_row * rows + first + i] = sum;
    if (first + i + 2 < rows) out[out_row * rows + first + i + 2] = two_rows_on;
  }
};

// ROWS_AT_ONCE rows are held unpacked, and share each load of activations. With a SHARING of 2, neighbouring lanes have
// the same group of different rows: shared memory then serves both with one access, but the weights' loads are less
// well coalesced.
template <int LANES, int PICKS, int ROWS_AT_ONCE, int SHARING>
struct QuantizedTile {
  static constexpr int ROWS = QUANTIZED_THREADS / LANES * LANE_ROWS;
  static_assert(LANES % GROUPS_PER_BLOCK == 0);  // so a lane keeps its place within the blocks
  static_assert(PICKS <= QUANTIZED_THREADS / WARP && LANES * SHARING <= WARP && LANE_ROWS == 4);

  using Halves = QuantizedRow::Halves<QUANTIZED_THREADS>;

  static DEVICE int first_group() { return threadIdx.x / SHARING % LANES; }

  // Multiplies tile number `tile` of the matrix. The whole block calls it, once no thread reads `x` any more.
  // With X_AHEAD, the first pick's row of x comes in the same trip to memory as the weights, which takes registers.
  template <class Format, bool X_AHEAD = false, class Output>
  static DEVICE void multiply(QuantizedRow* x, const Activations& activations, const BlockPicks& picks,
                              const ExpertMatrix& matrix, int tile, const Output& output) {
    constexpr bool LOADS_AHEAD = sizeof(typename Format::Raw) <= 48;  // wider groups would not fit the registers
    constexpr int AT_ONCE = LOADS_AHEAD ? ROWS_AT_ONCE : 1;
    const int groups = matrix.columns / GROUP, count = uniform(picks.count);
    const int first = tile * ROWS + (threadIdx.x / (SHARING * LANES) * SHARING + threadIdx.x % SHARING) * LANE_ROWS;
    __shared__ int out_rows[PICKS];
    if (threadIdx.x < PICKS) out_rows[threadIdx.x] = picks.out_row;
    Halves halves;
    if (X_AHEAD && !activations.codes) halves.load(activations.input, uniform(picks.x_row));
    const Planes planes{matrix.data, matrix.rows * groups};
    int row_starts[LANE_ROWS];
    typename Format::Raw raw[LANE_ROWS];
#pragma unroll
    for (int row = 0; row < LANE_ROWS; ++row) {
      row_starts[row] = held(Output::row(first, row, matrix.rows) * groups);
      if (LOADS_AHEAD) raw[row] = Format::load(planes, row_starts[row] + min(first_group(), groups - 1));
    }
    const uint32_t* codebook = stage_codebook<Format, QUANTIZED_THREADS>(matrix.codebook);
    stage<X_AHEAD>(x, activations, picks, groups, halves);
    __syncthreads();

    const auto walk = [&](auto most_picks) {
      constexpr int MOST = decltype(most_picks)::value;
      // A row's next group is requested as soon as this one is unpacked, if the registers have room for it by then.
      constexpr bool LOADS_EARLY = MOST == 1 || AT_ONCE == LANE_ROWS;
      float sums[MOST][LANE_ROWS] = {};
#pragma unroll 1
      for (int group = first_group(); group < groups; group += LANES) {
        const auto load = [&](int base, int which) {
#pragma unroll
          for (int row = base; row < base + AT_ONCE; ++row) raw[row] = Format::load(planes, row_starts[row] + which);
        };
#pragma unroll
        for (int base = 0; base < LANE_ROWS; base += AT_ONCE) {
          if (!LOADS_AHEAD) load(base, group);
          DecodedGroup<Format> weights[AT_ONCE];
#pragma unroll
          for (int row = 0; row < AT_ONCE; ++row) weights[row].decode(raw[base + row], first_group(), codebook);
          if (LOADS_AHEAD && LOADS_EARLY) load(base, min(group + LANES, groups - 1));
#pragma unroll
          for (int i = 0; i < MOST; ++i) {
            if (i > 0 && i >= count) break;
            const int4 low = x[i].codes[group], high = x[i].codes[QuantizedRow::SECOND + group];
            const float scale = x[i].scales[group];
#pragma unroll
            for (int row = 0; row < AT_ONCE; ++row) {
              sums[i][base + row] = fmaf(scale, weights[row].dot(low, high), sums[i][base + row]);
            }
          }
          if (LOADS_AHEAD && !LOADS_EARLY) load(base, min(group + LANES, groups - 1));
        }
      }
      reduce(sums, count, [&](int pick, int row, float sum, float two_rows_on) {
        if (pick < count) output.store(out_rows[pick], first, row, matrix.rows, sum, two_rows_on);
      });
    };
    if constexpr (LOADS_AHEAD && AT_ONCE < LANE_ROWS) {
      if (count == 1) return walk(Count<1>{});
    }
    walk(Count<PICKS>{});
  }

  template <bool X_AHEAD>
  static DEVICE void stage(QuantizedRow* x, const Activations& activations, const BlockPicks& picks, int groups,
                           Halves& halves) {
    if (activations.codes) {
      const int row = __shfl_sync(ALL_LANES, picks.x_row, warp_id());
      if (warp_id() < picks.count) x[warp_id()].copy(activations.codes, activations.scales, row, groups);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < picks.count; ++i) {
      if (i > 0 || !X_AHEAD) halves.load(activations.input, __shfl_sync(ALL_LANES, picks.x_row, i));
      x[i].fill(halves, groups);
    }
  }

  // Adds up a run's sums. Half of its lanes take rows 0 and 2, and the others rows 1 and 3, which halves the shuffles.
  // Within a half each lane keeps another pick, so that all picks are stored at once.
  template <int MOST, class Store>
  static DEVICE void reduce(const float (&sums)[MOST][LANE_ROWS], int count, Store store) {
    constexpr int HALF = LANES / 2;
    const int row = first_group() / HALF, place = first_group() % HALF;
#pragma unroll
    for (int base = 0; base < MOST; base += HALF) {
      if (base >= count) break;
      float kept[2] = {};
#pragma unroll
      for (int i = base; i < base + HALF && i < MOST; ++i) {
        if (i >= count) break;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float even = sums[i][2 * j], odd = sums[i][2 * j + 1];
          float total = (row ? odd : even) + __shfl_xor_sync(ALL_LANES, row ? even : odd, HALF * SHARING);
#pragma unroll
          for (int distance = HALF / 2; distance > 0; distance /= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance * SHARING);
          }
          kept[j] = i - base == place ? total : kept[j];
        }
      }
      store(base + place, row, kept[0], kept[1]);
    }
  }
};
