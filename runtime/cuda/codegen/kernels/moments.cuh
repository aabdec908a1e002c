// The sums of a product's results and of their squares, for a normalization that follows. Each warp leaves its own.
#pragma once
#include "common.cuh"

// A thread has eight columns, in units of 16 / COUNT. The results count as they are stored, so a constant has no variance.
template <class Stored, int COUNT>
DEVICE void add_moments(float (&moments)[COUNT], const float (&values)[8], bool exists) {
  if (exists) LANES(8) {
    const float value = bit_cast<Vector<Stored, 2>>(Stored::pair(values[lane & 6], values[lane | 1])).items[lane % 2];
    float* unit = moments + lane / (16 / COUNT) * 2;
    unit[0] += value;
    unit[1] += value * value;
  }
}

// Adds up the eight threads that have the same columns. While a thread has several totals, it gives half of them away.
template <int COUNT>
DEVICE void store_moments(float (&moments)[COUNT], float* sums, idx unit_stride, idx to_squares, bool exists) {
  int first = 0;
  UNROLL for (int step = 0; step < 3; ++step) {
    const int distance = 4 << step, half = COUNT >> (step + 1);
    const bool is_upper = threadIdx.x & distance;
    if (half == 0) {
      moments[0] += __shfl_xor_sync(~0u, moments[0], distance);
      exists = exists && !is_upper;
    }
    LANES(half) {
      const float lower = moments[lane], upper = moments[lane + half];
      moments[lane] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, distance);
    }
    first += is_upper * half;
  }
  if (exists) LANES((COUNT + 7) / 8) sums[(first + lane) / 2 * unit_stride + (first + lane) % 2 * to_squares] = moments[lane];
}
