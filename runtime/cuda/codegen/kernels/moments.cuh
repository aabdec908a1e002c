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
template <int DISTANCE = 4, int COUNT>
DEVICE void store_moments(const float (&moments)[COUNT], float* sums, idx unit_stride, idx to_squares, bool exists,
                          int first = 0) {
  if constexpr (DISTANCE < 32) {
    constexpr int HALF = COUNT / 2;
    const bool is_upper = threadIdx.x & DISTANCE;
    float kept[COUNT - HALF];
    LANES(COUNT - HALF) {
      const float lower = moments[lane], upper = moments[lane + HALF];
      kept[lane] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, DISTANCE);
    }
    store_moments<2 * DISTANCE>(kept, sums, unit_stride, to_squares, exists && (HALF || !is_upper), first + is_upper * HALF);
  } else if (exists) {
    LANES(COUNT) sums[(first + lane) / 2 * unit_stride + (first + lane) % 2 * to_squares] = moments[lane];
  }
}
