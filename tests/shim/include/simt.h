// The border between a kernel compiled for the CPU and the runtime that schedules its threads.
// Like NVRTC, the kernel side sees no standard header: that keeps it honest, and quick to compile.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_MASK = 0xffffffffu;

// As a default argument, `Site site = {}` is the caller's place in the source.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// Abandons the launch, which Python then raises as an exception.
[[noreturn]] void fail(Site site, const char* format, ...) __attribute__((format(printf, 2, 3)));

// Returns how many threads came with a true predicate.
int sync_block(bool predicate, Site site);

void sync_warp(unsigned mask, Site site);
unsigned long long shuffle(unsigned mask, unsigned long long bits, int source_lane, Site site);
unsigned ballot(unsigned mask, bool predicate, Site site);
unsigned match_any(unsigned mask, unsigned long long bits, Site site);

// Each kind of fragment deals a tile's 256 elements out to the lanes in its own order.
enum FragmentKind { A_ROW_MAJOR, A_COL_MAJOR, B_ROW_MAJOR, B_COL_MAJOR, ACCUMULATOR, FRAGMENT_KINDS };
constexpr int TILE = 16;
constexpr int LANE_ELEMENTS = TILE * TILE / WARP_SIZE;

// One lane's share of d = a * b + c.
struct Product {
  FragmentKind a_kind, b_kind;
  const unsigned short *a, *b;
  const float* c;
  float* d;
};

// With fewer `lines`, the others are repeats when loaded, and are not stored.
void load_operand(FragmentKind kind, unsigned short* elements, const unsigned short* tile, unsigned stride, Site site,
                  int lines = TILE);
void load_accumulator(float* elements, const float* tile, unsigned stride, bool col_major, Site site);
void store_accumulator(const float* elements, float* tile, unsigned stride, bool col_major, Site site,
                       int lines = TILE);
void multiply(const Product& product, Site site);

}  // namespace simt

#pragma GCC visibility pop
