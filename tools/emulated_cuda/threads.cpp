// Runs a kernel's blocks one after another. A block's threads are fibers that take turns at barriers and shuffles.
#include "threads.h"

#include <string.h>
#include <ucontext.h>

Dimension threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned BLOCK = 256;
constexpr unsigned WARP = 32;
constexpr unsigned STACK_BYTES = 1 << 17;

struct Barrier { unsigned waiting, round; };

// The builtin jumps save three words, where `swapcontext` would make a system call.
// The functions that jump are `noipa`, or g++ would conclude that a call of them changes no memory.
using Place = void* [5];

Place scheduler, fibers[BLOCK];
bool is_finished[BLOCK];
bool has_moved;
Barrier block_barrier, warp_barriers[BLOCK / WARP];
Slot slots[2][BLOCK];  // Exchanges alternate between these, so that each needs only one barrier.
void (*body)(const void*);
const void* fields;

__attribute__((noipa)) void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_over(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield() { switch_over(fibers[threadIdx.x], scheduler); }

void wait(Barrier& barrier, unsigned members) {
  unsigned round = barrier.round;
  has_moved = true;
  if (++barrier.waiting == members) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

void live() {
  while (true) {
    yield();
    body(fields);
    is_finished[threadIdx.x] = has_moved = true;
  }
}

__attribute__((noipa)) void enter(ucontext_t* context) {
  if (!__builtin_setjmp(scheduler)) setcontext(context);
}

void start_fibers() {
  static char stacks[BLOCK][STACK_BYTES];
  for (threadIdx.x = 0; threadIdx.x < BLOCK; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
    makecontext(&context, live, 0);
    enter(&context);
  }
}

// A warp runs as far ahead as it can, so that a missing barrier shows. Returns whether any of its threads moved.
bool run_warp(unsigned warp, unsigned flip, unsigned& unfinished) {
  bool has_run = false;
  do {
    has_moved = false;
    for (unsigned lane = 0; lane < WARP; lane++) {
      threadIdx.x = (warp * WARP + lane) ^ flip;
      if (is_finished[threadIdx.x]) continue;
      switch_over(scheduler, fibers[threadIdx.x]);
      unfinished -= is_finished[threadIdx.x];
    }
    has_run |= has_moved;
  } while (has_moved);
  return has_run;
}

bool run_block() {
  memset(is_finished, 0, sizeof(is_finished));
  unsigned flip = blockIdx.x % 2 ? 0 : BLOCK - 1;  // Every other block runs its threads backward.
  for (unsigned unfinished = BLOCK; unfinished;) {
    bool has_run = false;
    for (unsigned warp = 0; warp < BLOCK / WARP; warp++) has_run |= run_warp(warp, flip, unfinished);
    if (!has_run) return false;
  }
  return true;
}

}  // namespace

void __syncthreads() { wait(block_barrier, BLOCK); }

const Slot* exchange(const void* own, unsigned long nbytes) {
  unsigned warp = threadIdx.x / WARP;
  Slot* current = slots[warp_barriers[warp].round % 2];
  memcpy(current + threadIdx.x, own, nbytes);
  wait(warp_barriers[warp], WARP);
  return current + warp * WARP;
}

float widen_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short half_of_double(double value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

// Returns false if some threads wait at a barrier or a shuffle that others never reach.
extern "C" bool launch(void (*kernel)(const void*), const void* kernel_fields, unsigned blocks) {
  static bool are_idle = false;
  if (!are_idle) {
    block_barrier = {};
    memset(warp_barriers, 0, sizeof(warp_barriers));
    start_fibers();
  }
  body = kernel;
  fields = kernel_fields;
  gridDim.x = blocks;
  are_idle = true;
  // Blocks run backward, since a kernel may count on no order.
  for (blockIdx.x = blocks; are_idle && blockIdx.x--;) are_idle = run_block();
  return are_idle;
}
