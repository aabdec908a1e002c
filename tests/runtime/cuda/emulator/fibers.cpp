// Runs the threads of a cluster of blocks one after another, switching at barriers.
#include <setjmp.h>
#include <ucontext.h>

#define INSTANCE template
#include "kernels.h"

Place threadIdx, blockIdx, gridDim;

namespace emulator {
constexpr int STACK = 128 << 10;
alignas(1024) static unsigned char memories[MOST_BLOCKS][228 << 10];
unsigned char* shared;
unsigned fiber, shared_bytes, threads;
Barrier cluster, blocks[MOST_BLOCKS], warps[MOST / 32];
bool turn[MOST];
static bool done[MOST];
static unsigned finished;
static jmp_buf scheduler, fibers[MOST];
static void (*body)(const u64*);
static const u64* arguments;

unsigned char* shared_of(unsigned rank) { return memories[rank]; }

void pause() {
  if (!_setjmp(fibers[fiber])) _longjmp(scheduler, 1);
}

void wait(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round) pause();
}

static void serve() {
  for (;;) {
    if (!_setjmp(fibers[fiber])) _longjmp(scheduler, 1);
    body(arguments);
    done[fiber] = true, ++finished;
  }
}

// `shape` is the grid's two sizes, the threads of a block and its shared bytes.
extern "C" void launch(void (*kernel)(const u64*), const u64* values, const unsigned* shape) {
  static unsigned started;
  static char* stacks = static_cast<char*>(malloc(size_t(MOST) * STACK));
  body = kernel, arguments = values, gridDim = {shape[0], shape[1], 1}, threads = shape[2], shared_bytes = shape[3];
  for (; started < threads * gridDim.y; ++started) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + size_t(started) * STACK, 0, STACK};
    makecontext(&context, serve, 0);
    fiber = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned rank = 0; rank < gridDim.y; ++rank) memset(memories[rank], 0xff, shared_bytes);
    memset(done, 0, sizeof done), memset(turn, 0, sizeof turn);
    for (finished = 0; finished < threads * gridDim.y;)
      for (fiber = 0; fiber < threads * gridDim.y; ++fiber) {
        threadIdx.x = fiber % threads, blockIdx.y = fiber / threads, shared = memories[blockIdx.y];
        if (!done[fiber] && !_setjmp(scheduler)) _longjmp(fibers[fiber], 1);
      }
  }
}
}  // namespace emulator
