// Runs a grid, and turns whatever goes wrong in it into a message.
#include <link.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "scheduler.h"

namespace simt {
namespace {

constexpr int POISON = 0xff;  // NaN as a half and as a float, -1 as an integer
// A prime above any grid that fits in a test, so its multiples visit every block once.
constexpr uint64_t BLOCK_STEP = 2654435761;

sigjmp_buf abandon;
char message[2048];

struct SharedMemory {
  char* start;
  size_t bytes;
};

// The TLS segment that holds `variable`: all the __shared__ variables of its unit.
SharedMemory find_shared_memory(char* variable) {
  SharedMemory found{variable, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& found = *static_cast<SharedMemory*>(data);
        auto start = static_cast<char*>(library->dlpi_tls_data);
        for (int i = 0; start && i < library->dlpi_phnum; ++i) {
          const auto& segment = library->dlpi_phdr[i];
          if (segment.p_type != PT_TLS || found.start < start || found.start >= start + segment.p_memsz) continue;
          found = {start, segment.p_memsz};
          return 1;
        }
        return 0;
      },
      &found);
  if (!found.bytes) fail(NOWHERE, "cannot find the unit's shared memory");
  return found;
}

void run_grid(void (*kernel)(void**), void** arguments, SharedMemory shared) {
  uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  for (uint64_t turn = 1; turn <= blocks; ++turn) {
    uint64_t block = turn * BLOCK_STEP % blocks;
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                unsigned(block / gridDim.x / gridDim.y)};
    memset(shared.start, POISON, shared.bytes);
    run_block(kernel, arguments, turn);
  }
}

// While it lives, a crash fails the launch instead of ending the test process.
class CrashGuard {
 public:
  CrashGuard() {
    static char handler_stack[64 << 10];  // the fibre's own may be what overflowed
    stack_t stack{handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
      if (signal == SIGFPE) fail(NOWHERE, "integer division by zero");
      fail(NOWHERE, "invalid memory access at address %#zx", reinterpret_cast<size_t>(info->si_addr));
    };
    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &action, &previous_actions_[i]);
  }

  ~CrashGuard() {
    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &previous_actions_[i], nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};
  struct sigaction previous_actions_[std::size(SIGNALS)];
  stack_t previous_stack_;
};

// The leading fields of the records that -fsanitize passes to its handlers.
struct SanitizerSite {
  const char* file;
  unsigned line, column;
};
struct SanitizerType {
  unsigned short kind, info;
  char name[1];
};
struct MisalignedAccess {
  SanitizerSite site;
  const SanitizerType* type;
  unsigned char log2_alignment;
};
struct OutOfBounds {
  SanitizerSite site;
  const SanitizerType *array, *index;
};

}  // namespace

void fail(Site site, const char* format, ...) {
  int length = site.file ? snprintf(message, sizeof message, "%s:%d: ", site.file, site.line) : 0;
  length += snprintf(message + length, sizeof message - length, "block (%u, %u, %u), thread %u: ", blockIdx.x,
                     blockIdx.y, blockIdx.z, threadIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(message + length, sizeof message - length, format, values);
  va_end(values);
  siglongjmp(abandon, 1);
}

#pragma GCC visibility push(default)

// Units are compiled with the sanitizer's checks but not linked with its library: these take its place.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* record, void* pointer) {
  auto& access = *static_cast<const MisalignedAccess*>(record);
  size_t alignment = size_t{1} << access.log2_alignment;
  fail({access.site.file, int(access.site.line)}, "misaligned access to %s: %zu bytes past a multiple of %zu",
       access.type->name, reinterpret_cast<size_t>(pointer) % alignment, alignment);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* record, void* index) {
  auto& access = *static_cast<const OutOfBounds*>(record);
  fail({access.site.file, int(access.site.line)}, "index %d is out of bounds for %s",
       int(reinterpret_cast<intptr_t>(index)), access.array->name);
}

// Returns null, or what went wrong. `shared_variable` gives the address of any __shared__ variable in the unit.
extern "C" const char* simt_launch(void (*kernel)(void**), void** arguments, char* (*shared_variable)(), unsigned x,
                                   unsigned y, unsigned z, unsigned threads) {
  gridDim = {x, y, z};
  blockDim = {threads, 1, 1};
  CrashGuard guard;
  if (sigsetjmp(abandon, true)) return message;
  run_grid(kernel, arguments, find_shared_memory(shared_variable()));
  return nullptr;
}

#pragma GCC visibility pop

}  // namespace simt
