// A round's small copies. Either side may be pinned host memory.
//
// They are kernels, since on a copy engine they would queue behind the experts that move beside a round.
#include "clock.cuh"

constexpr int THREADS = 256;
constexpr int PARTS = 5;
constexpr int WAITERS = 1024;
constexpr int GAVE_UP = -1;  // as in v41.ops.interface

DEVICE void copy_word(void* target, const void* source, int words) {
  const int word = blockIdx.x * THREADS + threadIdx.x;
  if (word < words) static_cast<uint32_t*>(target)[word] = static_cast<const uint32_t*>(source)[word];
}

// The grid is (tiles of the longest part, parts). A thread has one word, so all reads of the host wait together.
// `clock`, if there is one, gets the time.
KERNEL(copy_parts, THREADS, 1)(void* target0, const void* source0, int words0, void* target1, const void* source1,
                               int words1, void* target2, const void* source2, int words2, void* target3,
                               const void* source3, int words3, void* target4, const void* source4, int words4,
                               int64_t* clock) {
  if (clock && blockIdx.x + blockIdx.y + threadIdx.x == 0) *clock = nanoseconds();
  if (blockIdx.y == 0) copy_word(target0, source0, words0);
  if (blockIdx.y == 1) copy_word(target1, source1, words1);
  if (blockIdx.y == 2) copy_word(target2, source2, words2);
  if (blockIdx.y == 3) copy_word(target3, source3, words3);
  if (blockIdx.y == PARTS - 1) copy_word(target4, source4, words4);
}

// Runs as one block. `waited` sums the waits in nanoseconds, and stays GAVE_UP after a timeout.
KERNEL(copy_when_ready, WAITERS, 1)(void* target, const void* source, int words, const int* ready, int64_t timeout,
                                    int64_t* waited) {
  if (threadIdx.x == 0) {
    const volatile int* flag = ready;
    if (!*flag && *waited != GAVE_UP) {
      const int64_t start = nanoseconds();
      while (!*flag && nanoseconds() - start < timeout) {
      }
      // The flag is read once more: a long pause, as when the GPU runs another process, is not the host's fault.
      *waited = *flag ? *waited + nanoseconds() - start : GAVE_UP;
    }
    __threadfence_system();  // the source is read after its flag
  }
  __syncthreads();
  for (int word = threadIdx.x; word < words; word += WAITERS) {
    static_cast<uint32_t*>(target)[word] = static_cast<const volatile uint32_t*>(source)[word];
  }
}
