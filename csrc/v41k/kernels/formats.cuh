// The weight formats, seen as groups of 32 consecutive weights.
//
// A matrix is stored as planes, one for each field of its ggml blocks (v41.ops.matrix), some with their bits
// in a better order (v41.ops.bit_order). A format has `load`, which only fetches a group's bytes, so that a kernel can
// start the next load before it decodes the last: Volta has no asynchronous copy. Integer formats then `unpack` to
// signed bytes, the form that both dp4a and the conversion to FP16 start from. Float formats give each `value`.
#pragma once

#include "common.cuh"

constexpr int GROUP = 32;
constexpr int GROUP_WORDS = 8;       // of unpacked bytes
constexpr int GROUPS_PER_BLOCK = 8;  // in the formats with blocks of 256

DEVICE int block_of(int group) { return static_cast<uint32_t>(group) / GROUPS_PER_BLOCK; }

struct Planes {
  const uint8_t* data;
  int groups;  // in the whole matrix

  // Item `index` of the plane that follows `bytes_before` bytes of each group.
  template <class T>
  DEVICE T at(int bytes_before, int index) const {
    return reinterpret_cast<const T*>(data + static_cast<int64_t>(groups) * bytes_before)[index];
  }
};

// Weight i is scales[i / 16] * (byte i of codes) - offset.
struct Unpacked {
  uint32_t codes[GROUP_WORDS];
  float scales[2];
  float offset;
};

// Column c of the weights meets x[c - first_input]. Columns outside the `inputs` meet zeros.
struct TileInput {
  const half* x;
  int first_input, inputs;
};

template <int WORDS>
struct Words {
  uint32_t word[WORDS];

  DEVICE void load(const Planes& planes, int first_vector) {
#pragma unroll
    for (int i = 0; i < WORDS / 4; ++i) {
      const uint4 v = planes.at<uint4>(0, first_vector + i);
      word[4 * i] = v.x, word[4 * i + 1] = v.y, word[4 * i + 2] = v.z, word[4 * i + 3] = v.w;
    }
  }
};

// Hides that a value is narrow. Otherwise the compiler keeps it so from one turn of a loop to the next, and masks it.
DEVICE uint32_t as_word(uint32_t value) {
#ifdef __CUDA_ARCH__
  asm("" : "+r"(value));
#endif
  return value;
}

DEVICE uint32_t byte_of(uint32_t word, int place) { return (word >> (8 * place)) & 0xff; }

// Flips the top bits of signed bytes, which adds 128 to each.
constexpr uint32_t TO_UNSIGNED = 0x80808080u;

// Eight bytes from a table of eight, by the nibbles of `selectors`.
DEVICE void look_up_bytes(uint32_t low, uint32_t high, uint32_t selectors, uint32_t* bytes) {
  bytes[0] = permute(low, high, selectors);
  bytes[1] = permute(low, high, selectors >> 16);
}

DEVICE uint32_t entry_at(const uint32_t* codebook, uint32_t offset) {
  return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(codebook) + offset);
}

// The codebook word whose index is byte `place` of `indices`. One dot product picks the byte and makes it an offset.
DEVICE uint32_t entry_by_byte(const uint32_t* codebook, uint32_t indices, int place) {
  return entry_at(codebook, __dp4a(indices, 4u << 8 * place, 0u));
}

// The same for two indices of 16 bits.
DEVICE uint32_t entry_by_half(const uint32_t* codebook, uint32_t indices, int place) {
#ifdef __CUDA_ARCH__
  return entry_at(codebook, __dp2a_lo(indices, 4u << 8 * place, 0u));
#else
  return codebook[indices >> 16 * place & 0xffff];
#endif
}

// (bits & mask) | ones in one instruction. The compiler spends two if both are constants.
DEVICE uint32_t masked_onto(uint32_t bits, uint32_t mask, uint32_t ones) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(ones));
  return bits;
#else
  return (bits & mask) | ones;
#endif
}

DEVICE float half_bits(uint32_t bits) { return __half2float(__ushort_as_half(static_cast<uint16_t>(bits))); }

template <int WORDS>
struct FloatFormat {
  static constexpr bool INTEGER = false, HAS_OFFSET = false;
  static constexpr int CODEBOOK_WORDS = 0;
  using Raw = Words<WORDS>;

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.load(planes, group * (WORDS / 4));
    return raw;
  }
};

struct F32 : FloatFormat<GROUP> {
  static DEVICE float value(const Raw& raw, int i) { return __uint_as_float(raw.word[i]); }
};

struct F16 : FloatFormat<GROUP / 2> {
  static DEVICE float value(const Raw& raw, int i) { return half_bits(raw.word[i / 2] >> (16 * (i % 2))); }
};

struct BF16 : FloatFormat<GROUP / 2> {
  static DEVICE float value(const Raw& raw, int i) {
    return __uint_as_float(i % 2 ? raw.word[i / 2] & 0xffff0000u : raw.word[i / 2] << 16);
  }
};

template <int CODEBOOK, int SCALES_ = 1, bool OFFSET = false>
struct IntegerFormat {
  static constexpr bool INTEGER = true, HAS_OFFSET = OFFSET;
  static constexpr int SCALES = SCALES_;           // how many of a group's two scales can differ
  static constexpr int CODEBOOK_WORDS = CODEBOOK;  // as v41.ops.cuda.base packs them
  static constexpr bool BY_TABLE = false;
};

// Its codes come from a table of bytes, so `unpack<TO_UNSIGNED>` gives them unsigned at no cost.
template <int CODEBOOK, int SCALES_ = 1>
struct TableFormat : IntegerFormat<CODEBOOK, SCALES_> {
  static constexpr bool BY_TABLE = true;
};

struct Q8_0 : IntegerFormat<0> {
  struct Raw { Words<8> codes; uint16_t d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.codes.load(planes, 2 * group);
    raw.d = planes.at<uint16_t>(32, group);
    return raw;
  }

  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t*) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) out.codes[i] = raw.codes.word[i];
    out.scales[0] = out.scales[1] = half_bits(raw.d);
    return out;
  }
};

// A block's header is d, dmin and 12 bytes of 6-bit scales and minima.
struct Q5_K : IntegerFormat<0, 1, true> {
  struct Raw { Words<4> nibbles; uint4 header; uint32_t fifth_bits; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.nibbles.load(planes, group);
    raw.header = planes.at<uint4>(16, block_of(group));
    raw.fifth_bits = planes.at<uint32_t>(18, group);
    return raw;
  }

  static DEVICE Unpacked unpack(const Raw& raw, int group, const uint32_t*) {
    const int place = group & 7;
    Unpacked out;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) {
      const uint32_t fifth_bits = i < 4 ? raw.fifth_bits << (4 - i) : raw.fifth_bits >> (i - 4);
      out.codes[i] = (raw.nibbles.word[i / 2] >> 4 * (i % 2) & 0x0f0f0f0fu) | (fifth_bits & 0x10101010u);
    }
    const uint32_t first = byte_of(raw.header.y, place & 3), second = byte_of(raw.header.z, place & 3);
    const uint32_t rest = byte_of(raw.header.w, place & 3);
    const uint32_t scale = place < 4 ? first & 63 : (rest & 15) | (first >> 6 << 4);
    const uint32_t minimum = place < 4 ? second & 63 : (rest >> 4) | (second >> 6 << 4);
    out.scales[0] = out.scales[1] = half_bits(raw.header.x) * scale;
    out.offset = half_bits(raw.header.x >> 16) * minimum;
    return out;
  }
};

// A weight is a 6-bit code less 32, and each 16 weights have a signed byte that scales d.
struct Q6_K : IntegerFormat<0, 2> {
  struct Raw { Words<4> nibbles; uint2 high_bits; uint16_t scales, d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.nibbles.load(planes, group);
    raw.high_bits = planes.at<uint2>(16, group);
    raw.scales = planes.at<uint16_t>(24, group);
    raw.d = planes.at<uint16_t>(26, block_of(group));
    return raw;
  }

  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t*) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) {
      const uint32_t pairs = i < 4 ? raw.high_bits.x : raw.high_bits.y;
      const uint32_t high_bits = i % 4 < 3 ? pairs << (4 - 2 * (i % 4)) : pairs >> 2;
      const uint32_t codes = (raw.nibbles.word[i / 2] >> 4 * (i % 2) & 0x0f0f0f0fu) | (high_bits & 0x30303030u);
      out.codes[i] = (codes + 0x60606060u) ^ 0x80808080u;  // takes 32 from each byte, with no borrow between them
    }
    out.scales[0] = half_bits(raw.d) * static_cast<int8_t>(raw.scales);
    out.scales[1] = half_bits(raw.d) * static_cast<int8_t>(raw.scales >> 8);
    return out;
  }
};

struct IQ4_NL : IntegerFormat<4> {
  struct Raw { Words<4> nibbles; uint16_t d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.nibbles.load(planes, group);
    raw.d = planes.at<uint16_t>(16, group);
    return raw;
  }

  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    const uint8_t* levels = reinterpret_cast<const uint8_t*>(codebook);
    Unpacked out;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) {
      const uint32_t nibbles = raw.nibbles.word[i % 4] >> (4 * (i / 4));
      out.codes[i] = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) out.codes[i] |= static_cast<uint32_t>(levels[(nibbles >> (8 * j)) & 15]) << (8 * j);
    }
    out.scales[0] = out.scales[1] = half_bits(raw.d);
    return out;
  }
};

// An IQ1 weight is g ± 1/8 with g in {-1, 0, 1}, so 8g ± 1 is its code. A codebook word has g + 1 in each nibble.
// `downwards` is 0 or -1. Unpacking is bound by the integer pipe, so the table is picked by a product, which runs on
// the other pipe.
template <uint32_t FLIP>
DEVICE void unpack_iq1(uint32_t entry, uint32_t downwards, uint32_t* codes) {
  constexpr uint32_t UP = 0x000901f9u ^ FLIP, DOWN = 0x0007fff7u ^ FLIP;
  look_up_bytes(UP + downwards * (UP - DOWN), 0, entry, codes);
}

// d (2s + 1) / 8, for the `width` bits s from `place` on. They go straight into a float, in which s counts quarters.
DEVICE float odd_eighths(float d, uint32_t bits, int place, int width) {
  const uint32_t base = (127u + 21 - place) << 23, mask = ((1u << width) - 1) << place;
  return d * (__uint_as_float(masked_onto(bits, mask, base)) - (__uint_as_float(base) - 0.125f));
}

struct IQ1_S : TableFormat<2048> {
  struct Raw { uint32_t low, high, d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    return {planes.at<uint32_t>(0, group), planes.at<uint16_t>(4, group),
            planes.at<uint16_t>(6, block_of(group))};
  }

  template <uint32_t FLIP = 0>
  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t index = byte_of(raw.low, i) | (((raw.high >> (3 * i)) & 7) << 8);
      unpack_iq1<FLIP>(codebook[index], -(raw.high >> 15), out.codes + 2 * i);
    }
    out.scales[0] = out.scales[1] = odd_eighths(half_bits(raw.d), raw.high, 12, 3);
    return out;
  }
};

struct IQ1_M : TableFormat<2048, 2> {
  struct Raw { uint32_t low, high; uint2 scales; };

  static DEVICE Raw load(const Planes& planes, int group) {
    return {planes.at<uint32_t>(0, group), as_word(planes.at<uint16_t>(4, group)),
            planes.at<uint2>(6, block_of(group))};
  }

  template <uint32_t FLIP = 0>
  static DEVICE Unpacked unpack(const Raw& raw, int group, const uint32_t* codebook) {
    Unpacked out;
    // Nibble i of `high` has the top of index i, under a bit that says whether its weights are shifted down.
    const uint32_t raised = raw.high << 12, high_bytes = (raw.high | raised) & 0x07070707u;  // of indices 0, 2, 1, 3
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t indices = __byte_perm(raw.low, high_bytes, i < 2 ? 0x6140 : 0x7352);
      const uint32_t downwards = i % 2 ? permute(raw.high, 0, i < 2 ? 0x8888 : 0x9999)
                                       : permute(raised, 0, i < 2 ? 0x9999 : 0xaaaa);
      unpack_iq1<FLIP>(entry_by_half(codebook, indices, i % 2), downwards, out.codes + 2 * i);
    }
    // Each of four 16-bit words has the 3-bit scales of two groups, under a nibble of d.
    const uint32_t tops = __byte_perm(raw.scales.x, raw.scales.y, 0x7531) & 0xf0f0f0f0u;
    const float d = half_bits(__byte_perm(tops * 0x11, 0, 0x4431));
    const uint64_t words = static_cast<uint64_t>(raw.scales.y) << 32 | raw.scales.x;
    const uint32_t scales = words >> (8 * (group & 6) + 6 * (group & 1));
    out.scales[0] = odd_eighths(d, scales, 0, 3);
    out.scales[1] = odd_eighths(d, scales, 3, 3);
    return out;
  }
};

// Negates the bytes whose bit is set in the low nibble of `signs`. The product spreads those bits to one a byte, and
// since no magnitude is 0, the +1 of the two's complement never carries.
DEVICE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
  const uint32_t ones = ((signs & 15) * 0x00204081u) & 0x01010101u;
  return (magnitudes ^ (ones * 0xff)) + ones;
}

// Seven signs are stored; the eighth makes the number of minuses even.
DEVICE uint32_t complete_signs(uint32_t stored) { return (stored & 127) | (__popc(stored & 127) << 7); }

// An IQ2 weight's size is 8, 25 or 43. A codebook word says which in each nibble, and `signs` has a minus in bit 2.
template <uint32_t FLIP>
DEVICE void unpack_iq2(uint32_t entry, uint32_t signs, uint32_t* codes) {
  look_up_bytes(0x002b1908u ^ FLIP, 0x00d5e7f8u ^ FLIP, entry | (signs & 0x44444444u), codes);
}

// In `stored`, bit 4i + j is sign i of the j-th eight weights. The top nibble becomes the eighth signs, for all four.
DEVICE uint32_t complete_sign_nibbles(uint32_t stored) {
  uint32_t parity = stored ^ stored << 16;
  parity ^= parity << 8;
  parity ^= parity << 4;
  return stored ^ (parity & 0xf0000000u);
}

DEVICE uint32_t signs_of(uint32_t nibbles, int j) { return j < 3 ? nibbles << (2 - j) : nibbles >> 1; }

DEVICE float iq2_scale(uint32_t d, uint32_t bits, int place = 0) { return odd_eighths(half_bits(d), bits, place, 4); }

struct IQ2_XXS : TableFormat<256> {
  struct Raw { uint2 bits; uint32_t d; };  // four indices; then 28 signs and a scale

  static DEVICE Raw load(const Planes& planes, int group) {
    return {planes.at<uint2>(0, group), planes.at<uint16_t>(8, block_of(group))};
  }

  template <uint32_t FLIP = 0>
  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    Unpacked out;
    const uint32_t signs = complete_sign_nibbles(raw.bits.y);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      unpack_iq2<FLIP>(entry_by_byte(codebook, raw.bits.x, i), signs_of(signs, i), out.codes + 2 * i);
    }
    out.scales[0] = out.scales[1] = iq2_scale(raw.d, raw.bits.y >> 28);
    return out;
  }
};

struct IQ2_XS : TableFormat<512, 2> {
  struct Raw { uint2 bits; uint32_t scales, d; };  // four low bytes of indices; then 28 signs, 4 ninth bits

  static DEVICE Raw load(const Planes& planes, int group) {
    return {planes.at<uint2>(0, group), planes.at<uint8_t>(8, group), planes.at<uint16_t>(9, block_of(group))};
  }

  template <uint32_t FLIP = 0>
  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    Unpacked out;
    const uint32_t signs = complete_sign_nibbles(raw.bits.y);
    const uint32_t ninth_bits = (raw.bits.y >> 28) * 0x00204081u & 0x01010101u;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t indices = __byte_perm(raw.bits.x, ninth_bits, i < 2 ? 0x5140 : 0x7362);
      unpack_iq2<FLIP>(entry_by_half(codebook, indices, i % 2), signs_of(signs, i), out.codes + 2 * i);
    }
    out.scales[0] = iq2_scale(raw.d, raw.scales);
    out.scales[1] = iq2_scale(raw.d, raw.scales, 4);
    return out;
  }
};

// Moves bit i of a byte to bit 2 of nibble i, half a byte at a time. Other bits of the result are not cleared.
DEVICE uint32_t spread_signs(uint32_t byte) { return ((byte * 0x1001 & 0x000f000fu) * 0x41 & 0x03030303u) * 0x24; }

struct IQ2_S : TableFormat<1024, 2> {
  struct Raw { uint32_t low, signs; uint8_t high, scales; uint16_t d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    const int in_next_plane = static_cast<uint32_t>(planes.groups) + group;  // saves the registers of two addresses
    return {planes.at<uint32_t>(0, group), planes.at<uint32_t>(0, in_next_plane), planes.at<uint8_t>(8, group),
            planes.at<uint8_t>(8, in_next_plane), planes.at<uint16_t>(10, block_of(group))};
  }

  template <uint32_t FLIP = 0>
  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t index = byte_of(raw.low, i) | (raw.high << (8 - 2 * i) & 0x300);
      unpack_iq2<FLIP>(codebook[index], spread_signs(byte_of(raw.signs, i)), out.codes + 2 * i);
    }
    out.scales[0] = iq2_scale(raw.d, raw.scales);
    out.scales[1] = iq2_scale(raw.d, raw.scales, 4);
    return out;
  }
};

struct IQ3_XXS : IntegerFormat<256> {
  struct Raw { uint2 indices; uint32_t signs_and_scale; uint16_t d; };

  static DEVICE Raw load(const Planes& planes, int group) {
    return {planes.at<uint2>(0, group), planes.at<uint32_t>(8, group),
            planes.at<uint16_t>(12, block_of(group))};
  }

  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t* codebook) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; ++i) {
      const uint32_t signs = complete_signs(raw.signs_and_scale >> (7 * (i / 2))) >> (4 * (i % 2));
      out.codes[i] = with_signs(codebook[byte_of(i < 4 ? raw.indices.x : raw.indices.y, i % 4)], signs);
    }
    out.scales[0] = out.scales[1] = 2.0f * iq2_scale(raw.d, raw.signs_and_scale >> 28);
    return out;
  }
};

// The drafter's two formats scale a group by 2^(e - 127) for a byte e, which reaches far past FP16 at both ends.
DEVICE float power_of_two(int exponent) {
  return __uint_as_float(exponent > -127 ? (exponent + 127) << 23 : 1u << (exponent + 149));
}

// Twice the values of the four E2M1 codes in the low half of `nibbles`. A byte permutation is a table of eight.
DEVICE uint32_t doubled_e2m1(uint32_t nibbles) {
  const uint32_t sizes = nibbles & 0x7777;
  const uint32_t positive = __byte_perm(0x03020100u, 0x0c080604u, sizes);
  const uint32_t negative = __byte_perm(0xfdfeff00u, 0xf4f8fafcu, sizes);
  return __byte_perm(positive, negative, 0x3210 | (nibbles & 0x8888) >> 1);
}

// For expert_gemv only, which keeps scales in FP32. Byte j holds weights j and j + 16.
struct MXFP4 : IntegerFormat<0> {
  struct Raw { Words<4> nibbles; uint8_t e; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.nibbles.load(planes, group);
    raw.e = planes.at<uint8_t>(16, group);
    return raw;
  }

  static DEVICE Unpacked unpack(const Raw& raw, int, const uint32_t*) {
    Unpacked out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = doubled_e2m1(raw.nibbles.word[i]), second = doubled_e2m1(raw.nibbles.word[i] >> 16);
      out.codes[i] = __byte_perm(first, second, 0x6420);
      out.codes[4 + i] = __byte_perm(first, second, 0x7531);
    }
    out.scales[0] = out.scales[1] = power_of_two(raw.e - 128);
    return out;
  }
};

// E4M3 codes, for the tensor cores only.
struct MXFP8 {
  static constexpr bool INTEGER = false;
  static constexpr int CODEBOOK_WORDS = 0;
  struct Raw { Words<8> codes; uint8_t e; };

  static DEVICE Raw load(const Planes& planes, int group) {
    Raw raw;
    raw.codes.load(planes, 2 * group);
    raw.e = planes.at<uint8_t>(32, group);
    return raw;
  }

  // A code's seven low bits, moved up by seven, are the half that is 2^-8 of its size, subnormals included. The scale
  // is applied as two factors that FP16 can hold, so up to a scale of 2^22 any weight that FP16 holds is exact.
  static DEVICE half2 pair(const Raw& raw, int i) {
    const int exponent = raw.e - 127 + 8;
    const half2 first = __float2half2_rn(power_of_two(min(exponent, 15)));
    const half2 second = __float2half2_rn(power_of_two(min(max(exponent - 15, 0), 15)));
    const uint32_t high_bytes = __byte_perm(raw.codes.word[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
    const uint32_t bits = (high_bytes & 0x80008000u) | (high_bytes >> 1 & 0x3f803f80u);
    return __hmul2(__hmul2(bit_cast<half2>(bits), first), second);
  }
};

// Weights 2i and 2i + 1 of a format that is not an integer one.
template <class Format>
DEVICE half2 half_pair(const typename Format::Raw& raw, int i) {
  return __floats2half2_rn(Format::value(raw, 2 * i), Format::value(raw, 2 * i + 1));
}

template <>
DEVICE half2 half_pair<MXFP8>(const MXFP8::Raw& raw, int i) {
  return MXFP8::pair(raw, i);
}

// The block's own copy of the codebook: look-ups are scattered, which shared memory serves far better than L1.
// The caller synchronises before the first look-up.
template <class Format, int THREADS>
DEVICE const uint32_t* stage_codebook(const uint32_t* codebook) {
  if constexpr (Format::CODEBOOK_WORDS == 0) {
    return nullptr;
  } else {
    __shared__ uint4 staged[Format::CODEBOOK_WORDS / 4];
#pragma unroll
    for (int first = 0; first < Format::CODEBOOK_WORDS / 4; first += THREADS) {
      const uint32_t i = first + threadIdx.x;
      if (i < Format::CODEBOOK_WORDS / 4) staged[i] = reinterpret_cast<const uint4*>(codebook)[i];
    }
    return reinterpret_cast<const uint32_t*>(staged);
  }
}

// A group's exact weights.
template <class Format>
DEVICE void to_floats(const typename Format::Raw& raw, int group, const uint32_t* codebook, float (&out)[GROUP]) {
  if constexpr (Format::INTEGER) {
    const Unpacked unpacked = Format::unpack(raw, group, codebook);
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      out[i] = unpacked.scales[i / 16] * static_cast<int8_t>(byte_of(unpacked.codes[i / 4], i % 4));
      if constexpr (Format::HAS_OFFSET) out[i] -= unpacked.offset;
    }
  } else {
#pragma unroll
    for (int i = 0; i < GROUP; ++i) out[i] = Format::value(raw, i);
  }
}

// Writes a group's weights as FP16 to `out`, in four vectors that start `stride` apart. Volta converts types at a
// quarter of its arithmetic rate, so a byte b becomes a half by its bits: 0x6400 | (b + 128) is exactly 1152 + b.
template <class Format>
DEVICE void store_halves(const typename Format::Raw& raw, int group, const uint32_t* codebook, half* out,
                         int stride = VECTOR) {
  uint32_t pairs[GROUP / 2];
  if constexpr (Format::INTEGER) {
    Unpacked unpacked;
    if constexpr (Format::BY_TABLE) unpacked = Format::template unpack<TO_UNSIGNED>(raw, group, codebook);
    else unpacked = Format::unpack(raw, group, codebook);
    // Codes from 0 to 31 are centred first. Otherwise a weight would be the small difference of two rounded terms.
    constexpr float CENTRE = Format::HAS_OFFSET ? 16.0f : 0.0f;
    constexpr uint32_t FLIP = Format::HAS_OFFSET || Format::BY_TABLE ? 0 : TO_UNSIGNED;
    const uint32_t exponent = 0x64 + (blockDim.z >> 8);  // not a constant, or each selector would take a register
    const half2 bias = __float2half2_rn(Format::HAS_OFFSET ? 1024.0f + CENTRE : 1152.0f);
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) {
      const uint32_t biased = __byte_perm(unpacked.codes[i / 2] ^ FLIP, exponent, i % 2 ? 0x4342 : 0x4140);
      const half2 codes = __hsub2(bit_cast<half2>(biased), bias), scale = __float2half2_rn(unpacked.scales[i / 8]);
      if constexpr (Format::HAS_OFFSET) {
        const float middle = fmaf(CENTRE, unpacked.scales[0], -unpacked.offset);
        pairs[i] = bit_cast<uint32_t>(__hfma2(codes, scale, __float2half2_rn(middle)));
      } else {
        pairs[i] = bit_cast<uint32_t>(__hmul2(codes, scale));
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) pairs[i] = bit_cast<uint32_t>(half_pair<Format>(raw, i));
  }
#pragma unroll
  for (int i = 0; i < GROUP / VECTOR; ++i) {
    store_vector(out + stride * i, make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]));
  }
}
