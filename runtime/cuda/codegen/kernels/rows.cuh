// Totals over whole rows of a product, whose columns lie with the BLOCKS of a cluster. A thread has part of ROWS rows.
// Each warp trades with the same warp of the other blocks, through two places in shared memory that take turns.
#pragma once
#include "common.cuh"

#ifdef HAS_WARPGROUPS
template <int BLOCKS, int ROWS, int WARPS>
struct RowTotals {
  static constexpr int QUAD_BYTES = 4 * ROWS, BLOCK_BYTES = 8 * QUAD_BYTES, PLACE_BYTES = 16 + BLOCKS * BLOCK_BYTES;

  u8* places;
  u32 trades = 0;

  // The first thread must then publish its barriers, and the cluster synchronize.
  DEVICE void prepare() const {
    if (BLOCKS > 1 && threadIdx.x == 0) LANES(2 * WARPS) init_barrier(shared_address(places) + lane * PLACE_BYTES, 1);
  }

  // All blocks combine the parts in the same order, and so get the same bits.
  template <class Join>
  DEVICE void join(float (&totals)[ROWS], Join combine) {
    join_lanes<4, 1, 32>(totals, combine);
    if constexpr (BLOCKS > 1) {
      // No block can come back to a place before all have sent to the other, and so have read this one.
      const int warp = __shfl_sync(~0u, threadIdx.x / 32 % WARPS, 0);  // tells the compiler that a warp agrees on it
      const u8* place = places + (warp * 2 + trades % 2) * PLACE_BYTES;
      const u8* parts = place + 16 + threadIdx.x % 32 / 4 * QUAD_BYTES;
      const u32 barrier = shared_address(place), own = shared_address(parts) + blockIdx.y * BLOCK_BYTES;
      if (threadIdx.x % 32 == 0) expect_bytes(barrier, BLOCKS * BLOCK_BYTES);
      UNROLL for (int first = 0; first < BLOCKS; first += 4)
        if (const int block = first + threadIdx.x % 4; block < BLOCKS)
          LANES(ROWS / 2) send_to_block(totals[2 * lane], totals[2 * lane + 1], own + 8 * lane, barrier, block);
      await_barrier(barrier, trades++ / 2 % 2);
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const auto part = *reinterpret_cast<const Vector<float, ROWS>*>(parts + block * BLOCK_BYTES);
        LANES(ROWS) totals[lane] = block ? combine(totals[lane], part.items[lane]) : part.items[lane];
      }
    }
  }
};
#endif
