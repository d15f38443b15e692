// Runs one block, with a fibre for each thread.
//
// A fibre runs until it has to wait, and those it wakes go on top of a stack, in a scrambled order. So a lane gets as
// far ahead of its warp, and a warp as far ahead of its block, as the kernel's barriers allow: a race loses here.
#include "scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <string>

#ifndef __x86_64__
#error "the SIMT shim's context switch is written for x86-64"
#endif

uint3 threadIdx, blockIdx, blockDim, gridDim;

// Pushes the callee-saved registers, leaves the stack pointer in *save, and undoes the same from `resume`.
extern "C" __attribute__((visibility("hidden"))) void simt_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .p2align 4
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace simt {
namespace {

constexpr int SAVED_REGISTERS = 6;
constexpr int MAX_WARPS = MAX_THREADS / WARP_SIZE;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = 4096;
// Stack tops a power of two apart would all fall in the same few cache sets.
constexpr size_t STAGGER_BYTES = 5 * 64, STAGGERS = 256;

constexpr Collective BLOCK_BARRIER{"__syncthreads", nullptr, false};

struct Fibre {
  void* stack_pointer;
  const Collective* awaited;
  Site site;
  unsigned mask;
  uint64_t uniform_calls;
};

struct Warp {
  unsigned live, waiting;  // waiting: at a warp collective
};

Fibre fibres[MAX_THREADS];
Exchange exchanges[MAX_THREADS];
Warp warps[MAX_WARPS];
int ready[MAX_THREADS], ready_count;
int warp_count, live_threads;
std::minstd_rand order;

struct {
  int arrived, votes, result;
  Site site;
} barrier;

void (*kernel)(void**);
void** kernel_arguments;
void* host_stack_pointer;

char* map_stacks() {
  void* stacks = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) fail(NOWHERE, "cannot map the fibres' stacks: %s", strerror(errno));
  for (int thread = 0; thread < MAX_THREADS; ++thread)
    if (mprotect(static_cast<char*>(stacks) + thread * STACK_BYTES, GUARD_BYTES, PROT_NONE))
      fail(NOWHERE, "cannot guard the fibres' stacks: %s", strerror(errno));
  return static_cast<char*>(stacks);
}

bool same_place(Site a, Site b) { return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file)); }

void wake_lanes(int warp, unsigned lanes) {
  // An odd step visits every lane once.
  unsigned draw = order(), step = draw / WARP_SIZE | 1;
  for (unsigned i = 0; i < WARP_SIZE; ++i) {
    int lane = (draw + i * step) % WARP_SIZE;
    if (lanes >> lane & 1) ready[ready_count++] = warp * WARP_SIZE + lane;
  }
}

void wake_block() {
  int shuffled[MAX_WARPS];
  std::iota(shuffled, shuffled + warp_count, 0);
  std::shuffle(shuffled, shuffled + warp_count, order);
  for (int i = 0; i < warp_count; ++i) wake_lanes(shuffled[i], warps[shuffled[i]].live);
}

// Hands the CPU to the next ready fibre, or back to run_block if there is none.
inline void suspend(void** save) {
  if (!ready_count) return simt_switch(save, host_stack_pointer);
  threadIdx.x = ready[--ready_count];
  Fibre& next = fibres[threadIdx.x];
  if (&next.stack_pointer != save) simt_switch(save, next.stack_pointer);
}

void release_barrier_if_full() {
  if (!barrier.arrived || barrier.arrived < live_threads) return;
  barrier.result = barrier.votes;
  barrier.arrived = barrier.votes = 0;
  wake_block();
}

// Completes the collective that `thread` waits at, if all of its live lanes are there.
inline void resolve_if_full(unsigned thread) {
  unsigned warp = thread / WARP_SIZE;
  const Fibre& self = fibres[thread];
  unsigned members = self.mask & warps[warp].live;
  if (members & ~warps[warp].waiting) return;
  bool agreed = true;
  for_each_lane(members, [&](int lane) {
    const Fibre& other = fibres[warp * WARP_SIZE + lane];
    agreed &= other.awaited == self.awaited && other.mask == self.mask &&
              (self.awaited->pairs_across_lines || same_place(other.site, self.site));
  });
  if (!agreed) return;
  self.awaited->resolve(exchanges + warp * WARP_SIZE, members);
  warps[warp].waiting &= ~members;
  wake_lanes(warp, members);
}

// As on Volta, nobody waits for a thread that has returned.
void run_thread() {
  kernel(kernel_arguments);
  int thread = threadIdx.x, lane = thread % WARP_SIZE;
  Warp& warp = warps[thread / WARP_SIZE];
  warp.live &= ~(1u << lane);
  --live_threads;
  for_each_lane(warp.waiting, [&](int other) {
    if (warp.waiting >> other & 1) resolve_if_full(thread - lane + other);
  });
  release_barrier_if_full();
  suspend(&fibres[thread].stack_pointer);
}

// A stack from which simt_switch "returns" into run_thread, aligned as after a call.
void* fresh_stack(int thread) {
  static char* stacks;
  if (!stacks) stacks = map_stacks();
  auto top = reinterpret_cast<void**>(stacks + (thread + 1) * STACK_BYTES - thread % STAGGERS * STAGGER_BYTES);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(run_thread);
  return top - 2 - SAVED_REGISTERS;
}

std::string describe_waits() {
  std::map<std::string, int> counts;
  for (int warp = 0; warp < warp_count; ++warp)
    for_each_lane(warps[warp].live, [&](int lane) {
      const Fibre& fibre = fibres[warp * WARP_SIZE + lane];
      ++counts[std::string(fibre.awaited->name) + " (" + fibre.site.file + ":" + std::to_string(fibre.site.line) + ")"];
    });
  std::string text;
  for (const auto& [place, count] : counts)
    text += (text.empty() ? "" : ", ") + std::to_string(count) + " wait at " + place;
  return text;
}

[[noreturn]] void fail_deadlock() {
  static std::string waits;  // fail() runs no destructors
  waits = describe_waits();
  fail(NOWHERE, "deadlock: not all live threads reach the same barrier or collective; %s", waits.c_str());
}

void check_uniform_calls() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    if (fibres[thread].uniform_calls == fibres[thread - thread % WARP_SIZE].uniform_calls) continue;
    threadIdx.x = thread;
    fail(NOWHERE, "the lanes of a warp differ in their wmma loads and stores: all must pass the same arguments");
  }
}

}  // namespace

void run_block(void (*entry)(void**), void** arguments, uint64_t seed) {
  kernel = entry;
  kernel_arguments = arguments;
  order.seed(seed);
  order.discard(2);  // the first draws from a small seed are small too
  live_threads = blockDim.x;
  warp_count = (live_threads + WARP_SIZE - 1) / WARP_SIZE;
  ready_count = barrier.arrived = barrier.votes = 0;
  std::fill_n(warps, warp_count, Warp{});
  for (int thread = 0; thread < live_threads; ++thread) {
    fibres[thread].stack_pointer = fresh_stack(thread);
    fibres[thread].uniform_calls = 0;
    warps[thread / WARP_SIZE].live |= 1u << thread % WARP_SIZE;
  }
  wake_block();
  suspend(&host_stack_pointer);
  if (live_threads) fail_deadlock();
  check_uniform_calls();
}

int sync_block(bool predicate, Site site) {
  Fibre& self = fibres[threadIdx.x];
  self.awaited = &BLOCK_BARRIER;
  self.site = site;
  if (barrier.arrived++ && !same_place(barrier.site, site))
    fail(site, "divergent __syncthreads: other threads wait at %s:%d", barrier.site.file, barrier.site.line);
  barrier.site = site;
  barrier.votes += predicate;
  release_barrier_if_full();
  suspend(&self.stack_pointer);
  return barrier.result;
}

uint64_t meet(const Collective& collective, unsigned mask, uint64_t value, int source_lane, Site site) {
  unsigned thread = threadIdx.x;
  unsigned own_bit = 1u << thread % WARP_SIZE;
  if (!(mask & own_bit)) fail(site, "the mask %#x of %s leaves out the calling lane", mask, collective.name);
  Fibre& self = fibres[thread];
  self.awaited = &collective;
  self.site = site;
  self.mask = mask;
  exchanges[thread].value = value;
  exchanges[thread].source_lane = source_lane;
  Warp& warp = warps[thread / WARP_SIZE];
  warp.waiting |= own_bit;
  resolve_if_full(thread);
  suspend(&self.stack_pointer);
  return exchanges[thread].result;
}

void record_uniform_call(uint64_t fingerprint) {
  constexpr uint64_t FNV_PRIME = 0x100000001b3;
  uint64_t& record = fibres[threadIdx.x].uniform_calls;
  record = (record ^ fingerprint) * FNV_PRIME;
}

}  // namespace simt
