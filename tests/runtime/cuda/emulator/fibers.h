// Runs a kernel's threads one after another, switching at barriers.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define FUNCTION(name) extern "C" float name##f(float); extern "C" double name(double);
FUNCTION(exp) FUNCTION(exp2) FUNCTION(expm1) FUNCTION(log) FUNCTION(log1p) FUNCTION(log2) FUNCTION(sqrt) FUNCTION(erf)
FUNCTION(floor) FUNCTION(ceil) FUNCTION(rint) FUNCTION(trunc) FUNCTION(sin) FUNCTION(cos) FUNCTION(tan) FUNCTION(sinh)
FUNCTION(cosh) FUNCTION(tanh) FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(asinh) FUNCTION(acosh)
FUNCTION(atanh) FUNCTION(fabs)
extern "C" {
float fmodf(float, float), powf(float, float), fmaxf(float, float), fminf(float, float);
double fmod(double, double), pow(double, double);
}

static struct { unsigned x, y, z; } threadIdx, blockIdx;

namespace emulator {
constexpr int MOST = 1024, STACK = 128 << 10;
struct Barrier { int arrived, round; };
alignas(1024) static unsigned char shared[228 << 10];
static unsigned shared_bytes, threads, finished;
static Barrier block, warps[MOST / 32];
static jmp_buf scheduler, fibers[MOST];
static bool done[MOST], turn[MOST];
static void (*body)();

inline void wait(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round)
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

// Every lane's value. Two sets of slots take turns, so that one barrier is enough.
template <class T>
const T* exchange(T value) {
  static T slots[2][MOST];
  T* set = slots[turn[threadIdx.x] ^= true];
  set[threadIdx.x] = value;
  wait(warps[threadIdx.x / 32], 32);
  return set + threadIdx.x / 32 * 32;
}

inline void fiber() {
  for (;;) {
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
    body();
    done[threadIdx.x] = true, ++finished;
  }
}

inline void launch(void (*kernel)(), const unsigned* shape) {
  static unsigned started;
  static char* stacks = static_cast<char*>(malloc(size_t(MOST) * STACK));
  body = kernel, threads = shape[3], shared_bytes = shape[4];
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

static const unsigned long long* arguments;
template <class T>
T argument(int number) {
  T value;
  memcpy(&value, arguments + number, sizeof(T));
  return value;
}
}  // namespace emulator
