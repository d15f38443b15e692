// Global rows as their 4-bit codes, two to a byte and the earlier one low, and then a scale byte for each block.
// Unpacking gives the very halves that an FP16 cache would hold.
#pragma once

#include "rounding.cuh"

constexpr int LATENT_BLOCK = 16;
constexpr int KEY_BLOCK = 32;
constexpr uint32_t NAN_SCALE = 0xff;  // in E4M3 and in E8M0

// E4M3 is FP16 cut short, with an exponent bias that is 8 less.
constexpr int E4M3_SHIFT = 7;
constexpr float E4M3_BIAS = 256.0f;

DEVICE int e2m1_code(float rounded) {
  const float size = fabsf(rounded);
  const int magnitude = static_cast<int>(size < 2.0f ? 2.0f * size : size < 4.0f ? size + 2.0f : 0.5f * size + 4.0f);
  return (magnitude & 7) | __float_as_uint(rounded) >> 31 << 3;
}

// Quantises and stores 64 consecutive values of a row. The whole warp calls this, each lane with its two at `column`.
DEVICE void store_packed(uint8_t* row, int width, int column, float2 v, int rounding) {
  const float scale = four_bit_scale(v, rounding);
  row[column / 2] = e2m1_code(e2m1(__fdiv_rn(v.x, scale))) | e2m1_code(e2m1(__fdiv_rn(v.y, scale))) << 4;
  const int block = rounding == ROUND_LATENT ? LATENT_BLOCK : KEY_BLOCK;
  const uint32_t byte = rounding == ROUND_LATENT ? __half_as_ushort(__float2half(scale / E4M3_BIAS)) >> E4M3_SHIFT
                                                 : __float_as_uint(scale) >> 23;
  // The norm spreads a NaN over the whole row, so checking a block's first value is enough.
  if (column % block == 0) row[width / 2 + column / block] = v.x != v.x ? NAN_SCALE : byte;
}

// Eight entries of a row that are still packed, so that a thread can have many loads in flight.
struct PackedVector {
  uint32_t codes, scale;
};

template <int WIDTH, int BLOCK>
DEVICE PackedVector load_packed(const uint8_t* row, int entry) {
  return {*reinterpret_cast<const uint32_t*>(row + entry / 2), row[WIDTH / 2 + entry / BLOCK]};
}

// Every E2M1 value is a half whose low byte is zero, so a byte permute looks up four at once.
template <class Scaled>
DEVICE uint4 unpack_codes(uint32_t codes, Scaled scaled) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t magnitudes = permute(0x3e3c3800u, 0x46444240u, (codes & 0x77777777u) >> 16 * i);
    const uint32_t signs = permute(codes << 4, codes, i ? 0xfbea : 0xd9c8);  // a code's sign is then a byte's
    const uint32_t high_bytes = magnitudes | (signs & 0x80808080u);
    pairs[2 * i] = bit_cast<uint32_t>(scaled(bit_cast<half2>(__byte_perm(high_bytes, 0, 0x1404))));
    pairs[2 * i + 1] = bit_cast<uint32_t>(scaled(bit_cast<half2>(__byte_perm(high_bytes, 0, 0x3424))));
  }
  return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

DEVICE uint4 unpack_latent(PackedVector packed) {
  const half2 scale = __half2half2(__hmul(__ushort_as_half(packed.scale << E4M3_SHIFT), __float2half(E4M3_BIAS)));
  return unpack_codes(packed.codes, [=](half2 pair) { return __hmul2(pair, scale); });
}

// A key's scale can lie below FP16's least, 2⁻²⁴. The part beyond that is applied first, exactly, so it rounds once.
DEVICE uint4 unpack_key(PackedVector packed) {
  const float whole = __uint_as_float(packed.scale << 23), within = fmaxf(whole, 0x1p-24f);
  const half2 beyond = __half2half2(__float2half(fminf(whole * 0x1p24f, 1.0f)));
  const half2 scale = __half2half2(__float2half(within));
  return unpack_codes(packed.codes, [=](half2 pair) { return __hmul2(__hmul2(pair, beyond), scale); });
}
