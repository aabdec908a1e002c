// Runs a kernel's threads one after another, switching at barriers.
#include <setjmp.h>
#include <ucontext.h>

#define INSTANCE template
#include "kernels.h"

Place threadIdx, blockIdx;

namespace emulator {
constexpr int STACK = 128 << 10;
alignas(1024) unsigned char shared[228 << 10];
unsigned shared_bytes, threads;
Barrier block, warps[MOST / 32];
bool turn[MOST];
static bool done[MOST];
static unsigned finished;
static jmp_buf scheduler, fibers[MOST];
static void (*body)(const u64*);
static const u64* arguments;

void wait(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round)
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void fiber() {
  for (;;) {
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
    body(arguments);
    done[threadIdx.x] = true, ++finished;
  }
}

extern "C" void launch(void (*kernel)(const u64*), const u64* values, const unsigned* shape) {
  static unsigned started;
  static char* stacks = static_cast<char*>(malloc(size_t(MOST) * STACK));
  body = kernel, arguments = values, threads = shape[3], shared_bytes = shape[4];
  for (; started < threads; ++started) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + size_t(started) * STACK, 0, STACK};
    makecontext(&context, fiber, 0);
    threadIdx.x = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  for (blockIdx.z = 0; blockIdx.z < shape[2]; ++blockIdx.z)
    for (blockIdx.x = 0; blockIdx.x < shape[0]; ++blockIdx.x) {
      memset(shared, 0xff, shared_bytes), memset(done, 0, sizeof done), memset(turn, 0, sizeof turn);
      for (finished = 0; finished < threads;)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
          if (!done[threadIdx.x] && !_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
    }
}
}  // namespace emulator
