// Operands of the tensor cores in shared memory: rows of 128 bytes, whose 16-byte chunks are swizzled
// against bank conflicts. Each warp owns 16 rows of a product.
#pragma once
#include "common.cuh"

DEVICE u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// Makes what each thread copied or stored visible to every warp's tensor cores.
DEVICE void publish_tiles() {
#ifdef HAS_WARPGROUPS
  show_to_tensor_cores();
#endif
  __syncthreads();
}

// sums += this warp's rows of a, times all rows of b, over 32 bytes of the inner axis.
template <class A, class B, int COLUMNS, class Sum>
DEVICE void warp_step(Sum (&sums)[COLUMNS / 2], u32 a_tile, u32 b_tile, int step) {
  const int lane = threadIdx.x % 32;
  u32 a[4], b[4];
  load_matrices(a, a_tile + swizzled(threadIdx.x / 32 * 16 + lane % 16, 2 * step + lane / 16));
  UNROLL for (int pair = 0; pair < COLUMNS / 16; ++pair) {
    load_matrices(b, b_tile + swizzled(16 * pair + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    warp_mma((A*)0, (B*)0, sums + 8 * pair, a, b[0], b[1]);
    warp_mma((A*)0, (B*)0, sums + 8 * pair + 4, a, b[2], b[3]);
  }
}
