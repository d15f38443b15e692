// A row of 8-bit activations in shared memory, with a scale for each group.
#pragma once

#include "formats.cuh"

constexpr int MAX_QUANTIZED_COLUMNS = 5120;

struct QuantizedRow {
  static constexpr int GROUPS = MAX_QUANTIZED_COLUMNS / GROUP, GROUP_LANES = GROUP / VECTOR;

  // The first 16 codes of every group, and then the second, so that neighbouring lanes read neighbouring bytes. The
  // padding puts a group's two halves in different banks.
  int4 codes[2][GROUPS + 4];
  float scales[GROUPS];

  // Quantises a row of `input` into this one. The whole block calls it, and synchronises before the row is read.
  template <int THREADS>
  DEVICE void fill(const TileInput& input, int columns) {
    constexpr int TURNS = (MAX_QUANTIZED_COLUMNS / VECTOR + THREADS - 1) / THREADS;
    uint4 vectors[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int column = (turn * THREADS + threadIdx.x) * VECTOR - input.first_input;
      const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
      vectors[turn] = present ? load_vector(input.x + column) : zero_vector();
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if ((turn * THREADS + warp_id() * WARP) * VECTOR >= columns) break;
      quantize(vectors[turn], turn * THREADS + threadIdx.x);
    }
  }

  // Quantises the row's vector `index`. The whole warp calls it.
  DEVICE void quantize(const uint4& vector, uint32_t index) {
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
    const int group = index / GROUP_LANES, part = index % GROUP_LANES;
    reinterpret_cast<uint2*>(&codes[part / 2][group])[part % 2] =
        make_uint2(__byte_perm(bytes[0], bytes[1], 0x5410), __byte_perm(bytes[2], bytes[3], 0x5410));
    if (part == 0) scales[group] = largest * (1.0f / 127.0f);
  }
};
