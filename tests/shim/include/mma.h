// nvcuda::wmma for the shapes that v41k uses, 16x16x16 and 8x32x16: half inputs, float accumulators.
#pragma once

#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace detail {
// As on a GPU, an operand fragment holds each of its elements twice.
template <simt::FragmentKind KIND>
struct Operand {
  using element_type = half;
  static constexpr int num_elements = 2 * simt::LANE_ELEMENTS;
  half x[num_elements];
};
}  // namespace detail

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment;
template <>
struct fragment<matrix_a, 16, 16, 16, half, row_major> : detail::Operand<simt::A_ROW_MAJOR> {};
template <>
struct fragment<matrix_a, 16, 16, 16, half, col_major> : detail::Operand<simt::A_COL_MAJOR> {};
template <>
struct fragment<matrix_b, 16, 16, 16, half, row_major> : detail::Operand<simt::B_ROW_MAJOR> {};
template <>
struct fragment<matrix_b, 16, 16, 16, half, col_major> : detail::Operand<simt::B_COL_MAJOR> {};
template <>
struct fragment<accumulator, 16, 16, 16, float> {
  using element_type = float;
  static constexpr int num_elements = simt::LANE_ELEMENTS;
  float x[num_elements];
};

namespace detail {
using Accumulator = fragment<accumulator, 16, 16, 16, float>;
}

template <class Fragment>
inline void fill_fragment(Fragment& filled, typename Fragment::element_type value) {
  for (auto& element : filled.x) element = value;
}

template <simt::FragmentKind KIND>
inline void load_matrix_sync(detail::Operand<KIND>& operand, const half* tile, unsigned stride, simt::Site site = {}) {
  simt::load_operand(KIND, (unsigned short*)operand.x, (const unsigned short*)tile, stride, site);
}

inline void load_matrix_sync(detail::Accumulator& sums, const float* tile, unsigned stride, layout_t layout,
                             simt::Site site = {}) {
  simt::load_accumulator(sums.x, tile, stride, layout == mem_col_major, site);
}

inline void store_matrix_sync(float* tile, const detail::Accumulator& sums, unsigned stride, layout_t layout,
                              simt::Site site = {}) {
  simt::store_accumulator(sums.x, tile, stride, layout == mem_col_major, site);
}

template <simt::FragmentKind A, simt::FragmentKind B>
inline void mma_sync(detail::Accumulator& d, const detail::Operand<A>& a, const detail::Operand<B>& b,
                     const detail::Accumulator& c, simt::Site site = {}) {
  static_assert(A <= simt::A_COL_MAJOR && B >= simt::B_ROW_MAJOR, "mma_sync takes a matrix_a, then a matrix_b");
  simt::multiply({A, B, (const unsigned short*)a.x, (const unsigned short*)b.x, c.x, d.x}, site);
}

// 8x32x16 is two products of 16x16x16 side by side, of which the first 8 rows count.

template <>
struct fragment<matrix_a, 8, 32, 16, half, row_major> {
  fragment<matrix_a, 16, 16, 16, half, row_major> repeated;
};
template <>
struct fragment<matrix_b, 8, 32, 16, half, col_major> {
  fragment<matrix_b, 16, 16, 16, half, col_major> sides[2];
};
template <>
struct fragment<accumulator, 8, 32, 16, float> {
  detail::Accumulator sides[2];
};

namespace detail {
using ThinLeft = fragment<matrix_a, 8, 32, 16, half, row_major>;
using ThinRight = fragment<matrix_b, 8, 32, 16, half, col_major>;
using ThinAccumulator = fragment<accumulator, 8, 32, 16, float>;
}  // namespace detail

inline void fill_fragment(detail::ThinAccumulator& filled, float value) {
  for (auto& side : filled.sides) fill_fragment(side, value);
}

inline void load_matrix_sync(detail::ThinLeft& left, const half* tile, unsigned stride, simt::Site site = {}) {
  simt::load_operand(simt::A_ROW_MAJOR, (unsigned short*)left.repeated.x, (const unsigned short*)tile, stride, site, 8);
}

inline void load_matrix_sync(detail::ThinRight& right, const half* tile, unsigned stride, simt::Site site = {}) {
  for (int side = 0; side < 2; ++side) load_matrix_sync(right.sides[side], tile + side * 16 * stride, stride, site);
}

inline void store_matrix_sync(float* tile, const detail::ThinAccumulator& sums, unsigned stride, layout_t layout,
                              simt::Site site = {}) {
  if (layout != mem_row_major) simt::fail(site, "the shim stores an 8x32 tile only by rows");
  for (int side = 0; side < 2; ++side)
    simt::store_accumulator(sums.sides[side].x, tile + side * 16, stride, false, site, 8);
}

inline void mma_sync(detail::ThinAccumulator& d, const detail::ThinLeft& a, const detail::ThinRight& b,
                     const detail::ThinAccumulator& c, simt::Site site = {}) {
  for (int side = 0; side < 2; ++side) mma_sync(d.sides[side], a.repeated, b.sides[side], c.sides[side], site);
}

}  // namespace nvcuda::wmma
