// Tensor-core tiles.
//
// A load or a store moves only the calling lane's elements and waits for nobody. CUDA does not promise that they order
// memory between lanes, so a missing __syncwarp next to one has to show.
#include <immintrin.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "scheduler.h"

namespace simt {
namespace {

constexpr int TILE_ELEMENTS = TILE * TILE;
constexpr unsigned POINTER_ALIGNMENT = 32, STRIDE_ALIGNMENT = 16;

// For each kind of fragment and each lane, where its elements lie in the tile, as row * TILE + column.
struct ElementOrder {
  uint8_t positions[FRAGMENT_KINDS][WARP_SIZE][LANE_ELEMENTS];

  ElementOrder() {
    std::mt19937 random;
    for (auto& kind : positions) {
      auto first = reinterpret_cast<uint8_t*>(kind);
      std::iota(first, first + TILE_ELEMENTS, 0);
      std::shuffle(first, first + TILE_ELEMENTS, random);
    }
  }
};
const ElementOrder ORDER;

// Calls move(element of the fragment, element of the tile in memory) for the calling lane's share.
template <class T, class Move>
inline void for_own_elements(FragmentKind kind, T* tile, unsigned stride, bool col_major, Site site, Move move) {
  auto address = reinterpret_cast<uintptr_t>(tile);
  if (address % POINTER_ALIGNMENT)
    fail(site, "misaligned wmma pointer: %zu bytes past a multiple of %u", address % POINTER_ALIGNMENT,
         POINTER_ALIGNMENT);
  if (stride * sizeof(T) % STRIDE_ALIGNMENT)
    fail(site, "a wmma leading dimension is %zu bytes; it must be a multiple of %u", stride * sizeof(T),
         STRIDE_ALIGNMENT);
  record_uniform_call(address ^ uint64_t{stride} << 40 ^ col_major);
  size_t row_step = col_major ? 1 : stride, column_step = col_major ? stride : 1;
  const uint8_t* positions = ORDER.positions[kind][threadIdx.x % WARP_SIZE];
  for (int i = 0; i < LANE_ELEMENTS; ++i)
    move(i, tile[positions[i] / TILE * row_step + positions[i] % TILE * column_step]);
}

void scatter(float* tile, const uint8_t* positions, const float* elements) {
  for (int i = 0; i < LANE_ELEMENTS; ++i) tile[positions[i]] = elements[i];
}

void scatter(float* tile, const uint8_t* positions, const unsigned short* halves) {
  float elements[LANE_ELEMENTS];
  _mm256_storeu_ps(elements, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves))));
  scatter(tile, positions, elements);
}

// The other lanes are suspended, so the fragments on their stacks can be read and written in place.
void resolve_product(Exchange* lanes, unsigned members) {
  if (members != FULL_MASK) fail(NOWHERE, "mma_sync needs all 32 lanes; the live ones are %#x", members);
  auto product_of = [&](int lane) -> const Product& { return *reinterpret_cast<const Product*>(lanes[lane].value); };
  float a[TILE_ELEMENTS], b[TILE_ELEMENTS], sums[TILE_ELEMENTS];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Product& product = product_of(lane);
    scatter(a, ORDER.positions[product.a_kind][lane], product.a);
    scatter(b, ORDER.positions[product.b_kind][lane], product.b);
    scatter(sums, ORDER.positions[ACCUMULATOR][lane], product.c);
  }
  constexpr int VECTOR_FLOATS = sizeof(__m256) / sizeof(float);
  for (int row = 0; row < TILE; ++row)
    for (int column = 0; column < TILE; column += VECTOR_FLOATS) {
      __m256 sum = _mm256_loadu_ps(sums + row * TILE + column);
      for (int k = 0; k < TILE; ++k)
        sum = _mm256_fmadd_ps(_mm256_set1_ps(a[row * TILE + k]), _mm256_loadu_ps(b + k * TILE + column), sum);
      _mm256_storeu_ps(sums + row * TILE + column, sum);
    }
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    float* d = product_of(lane).d;
    for (int i = 0; i < LANE_ELEMENTS; ++i) d[i] = sums[ORDER.positions[ACCUMULATOR][lane][i]];
  }
}

constexpr Collective PRODUCT{"mma_sync", resolve_product, false};

}  // namespace

void load_operand(FragmentKind kind, unsigned short* elements, const unsigned short* tile, unsigned stride, Site site) {
  for_own_elements(kind, tile, stride, kind == A_COL_MAJOR || kind == B_COL_MAJOR, site,
                   [&](int i, unsigned short stored) { elements[i] = elements[LANE_ELEMENTS + i] = stored; });
}

void load_accumulator(float* elements, const float* tile, unsigned stride, bool col_major, Site site) {
  for_own_elements(ACCUMULATOR, tile, stride, col_major, site, [&](int i, float stored) { elements[i] = stored; });
}

void store_accumulator(const float* elements, float* tile, unsigned stride, bool col_major, Site site) {
  for_own_elements(ACCUMULATOR, tile, stride, col_major, site, [&](int i, float& stored) { stored = elements[i]; });
}

void multiply(const Product& product, Site site) {
  meet(PRODUCT, FULL_MASK, reinterpret_cast<uintptr_t>(&product), 0, site);
}

}  // namespace simt
