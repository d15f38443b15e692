// Activations rounded to 8 bits, with a scale for each group.
#pragma once

#include "formats.cuh"

constexpr int MAX_QUANTIZED_COLUMNS = 5120;
constexpr int GROUP_LANES = GROUP / VECTOR;

struct QuantizedVector {
  uint2 codes;
  float scale;
};

// The whole warp calls this, and each run of GROUP_LANES lanes has a group.
DEVICE QuantizedVector quantize(const uint4& vector) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
  // As integers, the sizes of halves order as their values do, with NaN on top. So a NaN spreads through the scale
  // and reaches the logits, instead of turning into a plausible number.
  uint32_t top = 0;
#pragma unroll
  for (uint32_t pair : pairs) top = max(top, max(pair & 0x7fff, pair >> 16 & 0x7fff));
#pragma unroll
  for (int distance = 1; distance < GROUP_LANES; distance *= 2) {
    top = max(top, __shfl_xor_sync(ALL_LANES, top, distance));
  }
  const float largest = half_bits(top), factor = top ? __fdividef(127.0f, largest) : 0.0f;
  // Adding 1.5 x 2^23 rounds to an integer, whose low byte is the code.
  uint32_t bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto rounded = [&](uint32_t bits) { return __float_as_uint(fmaf(half_bits(bits), factor, 12582912.0f)); };
    bytes[i] = __byte_perm(rounded(pairs[i]), rounded(pairs[i] >> 16), 0x40);
  }
  return {make_uint2(__byte_perm(bytes[0], bytes[1], 0x5410), __byte_perm(bytes[2], bytes[3], 0x5410)),
          largest * (1.0f / 127.0f)};
}

// Vector `index` of a row of x, counted along the weights' columns.
DEVICE uint4 input_vector(const TileInput& input, int row, int index) {
  const int column = index * VECTOR - input.first_input;
  const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
  return present ? load_vector(input.x + (row * input.inputs + column)) : zero_vector();
}

// A row in shared memory. The block synchronises before it is read.
struct QuantizedRow {
  static constexpr int GROUPS = MAX_QUANTIZED_COLUMNS / GROUP;

  // The first 16 codes of every group, and then the second, so that neighbouring lanes read neighbouring bytes. The
  // padding puts a group's two halves in different banks.
  static constexpr int SECOND = GROUPS + 4;
  int4 codes[SECOND + GROUPS];
  float scales[GROUPS];

  // A thread's part of a row of x.
  template <int THREADS>
  struct Halves {
    static constexpr int TURNS = (GROUPS * GROUP_LANES + THREADS - 1) / THREADS;
    uint4 vectors[TURNS];

    DEVICE void load(const TileInput& input, int row) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) vectors[turn] = input_vector(input, row, turn * THREADS + threadIdx.x);
    }
  };

  // Rounds a row of x into this one. The whole block calls it.
  template <int THREADS>
  DEVICE void fill(const Halves<THREADS>& row, int groups) {
#pragma unroll
    for (int turn = 0; turn < Halves<THREADS>::TURNS; ++turn) {
      if (turn * THREADS + warp_id() * WARP >= groups * GROUP_LANES) break;
      const QuantizedVector own = quantize(row.vectors[turn]);
      const int group = (turn * THREADS + threadIdx.x) / GROUP_LANES, part = threadIdx.x % GROUP_LANES;
      reinterpret_cast<uint2*>(&codes[part / 2 * SECOND + group])[part % 2] = own.codes;
      if (part == 0) scales[group] = own.scale;
    }
  }

  // Copies a row of the results of `quantize_rows`. One warp calls it.
  DEVICE void copy(const int8_t* all_codes, const float* all_scales, int row, int groups) {
    const int4* from = reinterpret_cast<const int4*>(all_codes) + 2 * row * groups;
#pragma unroll 5
    for (int group = lane_id(); group < groups; group += WARP) {
      codes[group] = from[2 * group], codes[SECOND + group] = from[2 * group + 1];
      scales[group] = all_scales[row * groups + group];
    }
  }
};
