// Operands of the tensor cores in shared memory: rows of 128 bytes, whose 16-byte chunks are swizzled
// against bank conflicts. Each warp owns 16 rows of a product.
#pragma once
#include "common.cuh"

DEVICE u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// An address is in a descriptor's low half, so no carry need be computed.
DEVICE u64 moved(u64 descriptor, u32 chunks) { return descriptor & ~0xffffffffull | u32(descriptor) + chunks; }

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
  if constexpr (sizeof(A) == 4) UNROLL for (int at = 0; at < 4; ++at) a[at] = to_tf32(a[at]);
  UNROLL for (int pair = 0; pair < COLUMNS / 16; ++pair) {
    load_matrices(b, b_tile + swizzled(16 * pair + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    if constexpr (sizeof(B) == 4) UNROLL for (int at = 0; at < 4; ++at) b[at] = to_tf32(b[at]);
    warp_mma((A*)0, (B*)0, sums + 8 * pair, a, b[0], b[1]);
    warp_mma((A*)0, (B*)0, sums + 8 * pair + 4, a, b[2], b[3]);
  }
}

// The same in full float32, without tensor cores, over one chunk. A thread gets the sums that they would give it.
template <int COLUMNS>
DEVICE void float_step(float (&sums)[COLUMNS / 2], const u8* a_tile, const u8* b_tile, int chunk) {
  using Chunk = Vector<float, 4>;
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const Chunk upper = *reinterpret_cast<const Chunk*>(a_tile + swizzled(row, chunk));
  const Chunk lower = *reinterpret_cast<const Chunk*>(a_tile + swizzled(row + 8, chunk));
  UNROLL for (int group = 0; group < COLUMNS / 8; ++group) UNROLL for (int side = 0; side < 2; ++side) {
    const Chunk b = *reinterpret_cast<const Chunk*>(b_tile + swizzled(8 * group + threadIdx.x % 4 * 2 + side, chunk));
    LANES(4) {
      sums[4 * group + side] += upper.items[lane] * b.items[lane];
      sums[4 * group + 2 + side] += lower.items[lane] * b.items[lane];
    }
  }
}
