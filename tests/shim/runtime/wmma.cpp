// Tensor-core tiles.
//
// A load or a store moves only the calling lane's elements and waits for nobody. CUDA does not promise that they order
// memory between lanes, so a missing __syncwarp next to one has to show.
#include <immintrin.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "scheduler.h"

extern "C" {
__attribute__((visibility("default"))) bool simt_volta_sums = false;  // which is several times slower
}

namespace simt {
namespace {

constexpr unsigned POINTER_ALIGNMENT = 32, STRIDE_ALIGNMENT = 16;
constexpr int RUNS_PER_LINE = TILE / LANE_ELEMENTS;
constexpr int VOLTA_DEPTH = 4;

// A lane holds a run: half of one line of the tile, a line being a column of a column-major operand and otherwise a
// row. Which run, and in what order, is scrambled. A run fills one AVX register, which is what keeps this quick.
struct Share {
  int line, start;
  int from_run[LANE_ELEMENTS], to_run[LANE_ELEMENTS];  // a permutation and its inverse
};

struct Shares {
  Share of[FRAGMENT_KINDS][WARP_SIZE];

  Shares() {
    std::mt19937 random;
    for (auto& lanes : of) {
      for (int run = 0; run < WARP_SIZE; ++run) {
        Share& share = lanes[run];
        share.line = run / RUNS_PER_LINE;
        share.start = run % RUNS_PER_LINE * LANE_ELEMENTS;
        std::iota(share.from_run, share.from_run + LANE_ELEMENTS, 0);
        std::shuffle(share.from_run, share.from_run + LANE_ELEMENTS, random);
        for (int i = 0; i < LANE_ELEMENTS; ++i) share.to_run[share.from_run[i]] = i;
      }
      std::shuffle(lanes, lanes + WARP_SIZE, random);
    }
  }
};
const Shares SHARES;

using Tile = float[TILE][TILE];

__m256 permute(__m256 values, const int* order) {
  return _mm256_permutevar8x32_ps(values, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(order)));
}

__m256 widen(const unsigned short* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

void place(Tile tile, const Share& share, __m256 elements) {
  _mm256_storeu_ps(&tile[share.line][share.start], permute(elements, share.to_run));
}

// Checks a load's or a store's arguments, and returns the calling lane's share.
template <class T>
inline const Share& begin_access(FragmentKind kind, const T* tile, unsigned stride, bool col_major, Site site) {
  auto address = reinterpret_cast<uintptr_t>(tile);
  if (address % POINTER_ALIGNMENT)
    fail(site, "misaligned wmma pointer: %zu bytes past a multiple of %u", address % POINTER_ALIGNMENT,
         POINTER_ALIGNMENT);
  if (stride * sizeof(T) % STRIDE_ALIGNMENT)
    fail(site, "a wmma leading dimension is %zu bytes; it must be a multiple of %u", stride * sizeof(T),
         STRIDE_ALIGNMENT);
  record_uniform_call(address);
  record_uniform_call(2 * stride + col_major);
  return SHARES.of[kind][threadIdx.x % WARP_SIZE];
}

size_t accumulator_offset(const Share& share, int element, size_t stride, bool col_major) {
  size_t row = share.line, column = share.start + share.from_run[element];
  return col_major ? column * stride + row : row * stride + column;
}

void transpose(Tile tile) {
  for (int row = 0; row < TILE; ++row)
    for (int column = 0; column < row; ++column) std::swap(tile[row][column], tile[column][row]);
}

void add_product(const Tile a, const Tile b, Tile sums) {
  constexpr int ROWS = 4;  // at a time, for enough independent sums to hide an FMA's latency
  for (int row = 0; row < TILE; row += ROWS)
    for (int column = 0; column < TILE; column += LANE_ELEMENTS) {
      __m256 held[ROWS];
      for (int i = 0; i < ROWS; ++i) held[i] = _mm256_loadu_ps(&sums[row + i][column]);
      for (int k = 0; k < TILE; ++k)
        for (int i = 0; i < ROWS; ++i)
          held[i] = _mm256_fmadd_ps(_mm256_set1_ps(a[row + i][k]), _mm256_loadu_ps(&b[k][column]), held[i]);
      for (int i = 0; i < ROWS; ++i) _mm256_storeu_ps(&sums[row + i][column], held[i]);
    }
}

// A V100's tensor cores, as measured by Fasi, Higham, Mikaitis and Pranesh. They add four exact products to a sum at a
// time. All five terms are cut off at the last bit of the largest, and the result is cut off too: nothing is rounded.
__m256 add_as_volta(const __m256 (&terms)[VOLTA_DEPTH + 1]) {
  const __m256i exponent_bits = _mm256_set1_epi32(0x7f800000);
  __m256i largest = _mm256_castps_si256(_mm256_set1_ps(0x1p-100f)), count = _mm256_setzero_si256();
  __m256 rounded = _mm256_setzero_ps();
  for (__m256 term : terms) largest = _mm256_max_epi32(largest, _mm256_castps_si256(term) & exponent_bits);
  const __m256 unit = _mm256_castsi256_ps(largest) * 0x1p-23f, per_unit = 1.0f / unit;
  for (__m256 term : terms) count = _mm256_add_epi32(count, _mm256_cvttps_epi32(term * per_unit)), rounded += term;
  const __m256 nearest = _mm256_cvtepi32_ps(count);
  const __m256i grew = _mm256_cmpgt_epi32(_mm256_abs_epi32(_mm256_cvtps_epi32(nearest)), _mm256_abs_epi32(count));
  const __m256 cut = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(nearest), grew));
  return _mm256_blendv_ps(cut * unit, rounded, _mm256_castsi256_ps(_mm256_cmpeq_epi32(largest, exponent_bits)));
}

void add_product_as_volta(const Tile a, const Tile b, Tile sums) {
  for (int first = 0; first < TILE; first += VOLTA_DEPTH)
    for (int row = 0; row < TILE; ++row)
      for (int column = 0; column < TILE; column += LANE_ELEMENTS) {
        __m256 terms[VOLTA_DEPTH + 1] = {_mm256_loadu_ps(&sums[row][column])};
        for (int k = 0; k < VOLTA_DEPTH; ++k) terms[k + 1] = a[row][first + k] * _mm256_loadu_ps(&b[first + k][column]);
        _mm256_storeu_ps(&sums[row][column], add_as_volta(terms));
      }
}

// The other lanes are suspended, so the fragments on their stacks can be read and written in place.
void resolve_product(Exchange* lanes, unsigned members) {
  if (members != FULL_MASK) fail(NOWHERE, "mma_sync needs all 32 lanes; the live ones are %#x", members);
  auto product_of = [&](int lane) -> const Product& { return *reinterpret_cast<const Product*>(lanes[lane].value); };
  FragmentKind a_kind = product_of(0).a_kind, b_kind = product_of(0).b_kind;
  alignas(__m256) Tile a, b, sums;
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Product& product = product_of(lane);
    place(a, SHARES.of[a_kind][lane], widen(product.a));
    place(b, SHARES.of[b_kind][lane], widen(product.b));
    place(sums, SHARES.of[ACCUMULATOR][lane], _mm256_loadu_ps(product.c));
  }
  if (a_kind == A_COL_MAJOR) transpose(a);
  if (b_kind == B_COL_MAJOR) transpose(b);
  (simt_volta_sums ? add_product_as_volta : add_product)(a, b, sums);
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Share& share = SHARES.of[ACCUMULATOR][lane];
    _mm256_storeu_ps(product_of(lane).d, permute(_mm256_loadu_ps(&sums[share.line][share.start]), share.from_run));
  }
}

constexpr Collective PRODUCT{"mma_sync", resolve_product, false};

}  // namespace

void load_operand(FragmentKind kind, unsigned short* elements, const unsigned short* tile, unsigned stride, Site site,
                  int lines) {
  const Share& share = begin_access(kind, tile, stride, kind == A_COL_MAJOR || kind == B_COL_MAJOR, site);
  __m256 own = permute(widen(tile + size_t{stride} * (share.line % lines) + share.start), share.from_run);
  __m128i halves = _mm256_cvtps_ph(own, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(elements), _mm256_set_m128i(halves, halves));
}

void load_accumulator(float* elements, const float* tile, unsigned stride, bool col_major, Site site) {
  const Share& share = begin_access(ACCUMULATOR, tile, stride, col_major, site);
  for (int i = 0; i < LANE_ELEMENTS; ++i) elements[i] = tile[accumulator_offset(share, i, stride, col_major)];
}

void store_accumulator(const float* elements, float* tile, unsigned stride, bool col_major, Site site, int lines) {
  const Share& share = begin_access(ACCUMULATOR, tile, stride, col_major, site);
  if (share.line >= lines) return;
  for (int i = 0; i < LANE_ELEMENTS; ++i) tile[accumulator_offset(share, i, stride, col_major)] = elements[i];
}

void multiply(const Product& product, Site site) {
  meet(PRODUCT, FULL_MASK, reinterpret_cast<uintptr_t>(&product), 0, site);
}

}  // namespace simt
