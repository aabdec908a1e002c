// The main loop of matrix products and convolutions. Generated code says where the operands
// lie and what becomes of the sums.
//
// A block multiplies ROWS x COLUMNS. A stage holds 128 bytes of the inner axis for each of them.
#pragma once
#include "moments.cuh"
#include "tiles.cuh"

template <class T> constexpr bool IS_FLOAT32 = false;
template <> constexpr bool IS_FLOAT32<float> = true;

// With LAG, the tensor cores still work on one stage while the next is made ready, so one stage fewer is loading.
template <class A, class B, class Sum, int ROWS, int COLUMNS, int STAGES, int LAG>
struct Product {
  static constexpr int THREADS = 2 * ROWS, SUMS = COLUMNS / 2, A_BYTES = ROWS * 128, STAGE_BYTES = (ROWS + COLUMNS) * 128;
  static constexpr int AHEAD = STAGES - 1 - LAG;
#ifdef HAS_WARPGROUPS
  static constexpr bool BY_WARPGROUPS = sizeof(A) < 4;
#else
  static constexpr bool BY_WARPGROUPS = false;
#endif

  // A thread copies the same chunk of every (THREADS / 8)th row.
  static DEVICE int copied_row(int turn) { return threadIdx.x / 8 + turn * (THREADS / 8); }
  static DEVICE u32 copied_offset(int turn) { return swizzled(copied_row(turn), threadIdx.x % 8); }

  // Columns are shuffled within each 32, so that a thread's sums are eight neighbours and are stored at once.
  static DEVICE int copied_column(int turn) {
    const int row = copied_row(turn);
    return (row & ~31) + (row & 6) * 4 + (row >> 3 & 3) * 2 + (row & 1);
  }
  static DEVICE int owned_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

  // Adds up `count` stages from `first` on. Weights do not depend on the kernel before, so they load early.
  template <bool B_IS_WEIGHT, int STEPS, class CopyA, class CopyB, class PrepareA, class Multiply>
  static DEVICE void run(Sum (&sums)[SUMS], u8* shared, int first, int count, CopyA copy_a, CopyB copy_b,
                         PrepareA prepare_a, Multiply warpgroup_mma) {
    const u32 base = shared_address(shared);
    release_next_kernel();
    if (!B_IS_WEIGHT) await_previous_kernel();
    _Pragma("unroll 1") for (int tile = 0; tile < AHEAD && tile < count; ++tile)
      copy_b(first + tile, shared + tile * STAGE_BYTES + A_BYTES);
    if (B_IS_WEIGHT) await_previous_kernel();
    _Pragma("unroll 1") for (int tile = 0; tile < AHEAD; ++tile) {
      if (tile < count) copy_a(first + tile, shared + tile * STAGE_BYTES);
      commit_copies();
    }
    LANES(SUMS) sums[lane] = 0;
#ifdef HAS_WARPGROUPS
    if constexpr (BY_WARPGROUPS) LANES(SUMS) pin(sums[lane]);
#endif
    int stage = 0, spare = AHEAD;
    _Pragma("unroll 1") for (int tile = 0; tile < count; ++tile) {
      await_copies<AHEAD - 1>();
      prepare_a(first + tile, shared + stage * STAGE_BYTES);
      begin_stage<STEPS>(sums, base + stage * STAGE_BYTES, warpgroup_mma);
      if (const int next = tile + AHEAD; next < count) {
        copy_a(first + next, shared + spare * STAGE_BYTES);
        copy_b(first + next, shared + spare * STAGE_BYTES + A_BYTES);
      }
      commit_copies();
      end_stage<STEPS>(sums, shared + stage * STAGE_BYTES);
      spare = spare + 1 == STAGES ? 0 : spare + 1;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
#ifdef HAS_WARPGROUPS
    if constexpr (BY_WARPGROUPS) {
      await_warpgroup_mma<0>();
      LANES(SUMS) pin(sums[lane]);
    }
#endif
  }

  template <int STEPS, class Multiply>
  static DEVICE void begin_stage(Sum (&sums)[SUMS], u32 stage, Multiply warpgroup_mma) {
    publish_tiles();
#ifdef HAS_WARPGROUPS
    if constexpr (BY_WARPGROUPS) {
      const u64 a = tile_descriptor(stage + threadIdx.x / 128 * 64 * 128), b = tile_descriptor(stage + A_BYTES);
      begin_warpgroup_mma();
      UNROLL for (int step = 0; step < STEPS; ++step) warpgroup_mma(sums, a + 2 * step, b + 2 * step);
      commit_warpgroup_mma();
    }
#endif
  }

  template <int STEPS>
  static DEVICE void end_stage(Sum (&sums)[SUMS], const u8* stage) {
    if constexpr (BY_WARPGROUPS) {
#ifdef HAS_WARPGROUPS
      await_warpgroup_mma<LAG>();
#endif
    } else if constexpr (IS_FLOAT32<A>) {
      _Pragma("unroll 2") for (int chunk = 0; chunk < 2 * STEPS; ++chunk)
        float_step<COLUMNS>(sums, stage, stage + A_BYTES, chunk);
    } else {
      const u32 a = shared_address(stage);
      UNROLL for (int step = 0; step < STEPS; ++step) warp_step<A, B, COLUMNS>(sums, a, a + A_BYTES, step);
    }
  }

#ifdef HAS_WARPGROUPS
  // The blocks of a cluster each hold a part of the inner axis. Returns whether this warp got its rows' totals.
  template <int SPLIT_K>
  static DEVICE bool gather_parts(Sum (&sums)[SUMS], u8* shared) {
    const bool owner = threadIdx.x / 32 % SPLIT_K == blockIdx.y;
    auto* mine = reinterpret_cast<Vector<Sum, 4>*>(shared) + threadIdx.x;
    __syncthreads();
    if (!owner) LANES(SUMS / 4)
      mine[lane * THREADS] = {sums[4 * lane], sums[4 * lane + 1], sums[4 * lane + 2], sums[4 * lane + 3]};
    sync_cluster();
    if (owner) UNROLL for (int other = 1; other < SPLIT_K; ++other) {
      u32 words[SUMS / 4][4];
      LANES(SUMS / 4) load_from_block(words[lane], shared_address(mine + lane * THREADS), (blockIdx.y + other) % SPLIT_K);
      LANES(SUMS) sums[lane] += bit_cast<Sum>(words[lane / 4][lane % 4]);
    }
    sync_cluster();
    return owner;
  }
#endif
};
