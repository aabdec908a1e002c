// What emulated kernels see of fibers.cpp.
#pragma once
#include <stdlib.h>
#include <string.h>

#define FUNCTION(name) extern "C" float name##f(float); extern "C" double name(double);
FUNCTION(exp) FUNCTION(exp2) FUNCTION(expm1) FUNCTION(log) FUNCTION(log1p) FUNCTION(log2) FUNCTION(sqrt) FUNCTION(erf)
FUNCTION(floor) FUNCTION(ceil) FUNCTION(rint) FUNCTION(trunc) FUNCTION(sin) FUNCTION(cos) FUNCTION(tan) FUNCTION(sinh)
FUNCTION(cosh) FUNCTION(tanh) FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(asinh) FUNCTION(acosh)
FUNCTION(atanh) FUNCTION(fabs)
extern "C" {
float fmodf(float, float), powf(float, float), fmaxf(float, float), fminf(float, float);
double fmod(double, double), pow(double, double);
}

extern struct Place { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

namespace emulator {
constexpr int MOST = 4096, MOST_BLOCKS = 8;
struct Barrier { int arrived, round; };
// The running thread's number in its cluster, and its block's shared memory.
extern unsigned fiber;
extern unsigned char* shared;
extern unsigned shared_bytes, threads;
extern Barrier cluster, blocks[], warps[];
extern bool turn[];

void pause();
void wait(Barrier& barrier, int count);
unsigned char* shared_of(unsigned rank);

// Every lane's value. Two sets of slots take turns, so that one barrier is enough.
template <class T>
const T* exchange(T value) {
  static T slots[2][MOST];
  T* set = slots[turn[fiber] ^= true];
  set[fiber] = value;
  wait(warps[fiber / 32], 32);
  return set + fiber / 32 * 32;
}
}  // namespace emulator
