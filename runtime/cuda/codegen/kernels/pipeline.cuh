// Large products and convolutions on Hopper. A block stays on its multiprocessor and takes tile after tile.
//
// One warpgroup, the producer, fills a ring of stages in shared memory. The others, the consumers, multiply them. A
// TEAM of those shares each tile. Two TEAMS take turns, so that one's epilogue runs while the other has the tensor cores.
// The blocks of a CLUSTER have the same columns, and each copies its share of the second operand for all of them.
// Or the blocks of a cluster lie ABREAST and have the same rows, so that the epilogue can normalize those.
#pragma once
#include "moments.cuh"
#include "rows.cuh"
#include "tiles.cuh"

#ifdef HAS_WARPGROUPS
// A stage's first operand is a stack of images, WIDTH x HEIGHT, with ROW_BYTES of the inner axis for each pixel. One
// instruction takes a patch of 8 x 8 pixels. A window's taps read the same patch, shifted, so a pixel is copied once.
// A matrix is an image that is eight pixels wide.
template <int ROW_BYTES, int WIDTH, int HEIGHT, int ACROSS, int DOWN, int TAPS_X, int TAPS_Y, int GAP_X, int GAP_Y>
struct Patches {
  static constexpr int TAPS = TAPS_X * TAPS_Y, CHUNKS = ROW_BYTES / 16;

  static DEVICE u32 offset(int pixel, int chunk) {
    return pixel * ROW_BYTES + (chunk ^ (pixel * ROW_BYTES / 128 % CHUNKS)) * 16;
  }
  static DEVICE int corner(int patch) {
    return patch / (ACROSS * DOWN) * WIDTH * HEIGHT + patch / ACROSS % DOWN * 8 * WIDTH + patch % ACROSS * 8;
  }
  static DEVICE int shift(int tap) { return tap / TAPS_X * GAP_Y * WIDTH + tap % TAPS_X * GAP_X; }
  static DEVICE u64 of_pixels(u32 address) { return tile_descriptor<ROW_BYTES, WIDTH * ROW_BYTES>(address); }
  static DEVICE u64 of_weights(u32 address) { return tile_descriptor<ROW_BYTES>(address); }
};

// A consumer has BANDS patches of COLUMNS sums. A_BYTES is what the copy engine brings of the first operand, or zero
// if the producer's threads copy it. With KEEPS_B, each lap of the ring has the same second operand. If that is a
// weight, its first EARLY stages are copied while the kernel before finishes.
template <class Sum, class Layout, int BANDS, int COLUMNS, int TEAM, int TEAMS, int CLUSTER, int STAGES, int A_ROOM,
          int A_BYTES, bool KEEPS_B, int EARLY>
struct Pipeline {
  static constexpr int SUMS = COLUMNS / 2, TAP_BYTES = COLUMNS * Layout::CHUNKS * 16, B_BYTES = Layout::TAPS * TAP_BYTES;
  static constexpr int STAGE_BYTES = A_ROOM + B_BYTES;
  static constexpr bool BY_THREADS = A_BYTES == 0;
  static constexpr int PRODUCER_REGISTERS = TEAM * TEAMS == 4 ? 32 : BY_THREADS ? 104 : 40;
  static constexpr int CONSUMER_REGISTERS = TEAM * TEAMS == 4 ? 112 : BY_THREADS ? 200 : 232;

  u32 base;
  int stage = 0, lap = 0;
  int member = 0;
  bool has_b = false, has_started = false;

  DEVICE u32 filled(int at) const { return base + STAGES * STAGE_BYTES + 8 * at; }
  DEVICE u32 emptied(int at) const { return filled(STAGES + at); }
  DEVICE u32 turn_of(int team) const { return filled(2 * STAGES + team); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1, has_b = KEEPS_B;
  }

  // As in product.cuh, but the copy engine shuffles the columns.
  DEVICE int owned_patch(int band) const { return member * BANDS + band; }
  static DEVICE int owned_row(int half) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

  // `produce(tile)` calls `fill`, and `finish(tile, sums)` writes the results, for which `prefetch(tile)` prepares.
  // Each tile takes `depth` stages.
  template <int STEPS, bool ABREAST, class Produce, class Multiply, class Prefetch, class Finish>
  DEVICE void run(u8* shared, idx tiles, int depth, Produce produce, Multiply warpgroup_mma, Prefetch prefetch, Finish finish) {
    base = shared_address(shared);
    if (threadIdx.x == 0) {
      LANES(STAGES) init_barrier(filled(lane), BY_THREADS ? 129 : 1), init_barrier(emptied(lane), 4 * TEAM * CLUSTER);
      LANES(2) init_barrier(turn_of(lane), 4 * TEAM);
      publish_barriers();
    }
    release_next_kernel();
    CLUSTER > 1 || ABREAST ? sync_cluster() : __syncthreads();
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that a warp agrees on it
    if (group != 0 || !EARLY) await_previous_kernel();
    if (group == 0) {
      give_registers<PRODUCER_REGISTERS>();
      if (!BY_THREADS && threadIdx.x != 0) return;
      _Pragma("unroll 1") for (idx tile = blockIdx.x; tile < tiles; tile += gridDim.x) produce(tile);
      // A block must stay while copies and other blocks may still signal its barriers.
      if (BY_THREADS || CLUSTER > 1) LANES(STAGES) await_barrier(emptied(stage), lap ^ 1), advance();
    } else {
      take_registers<CONSUMER_REGISTERS>();
      consume<STEPS>(group - 1, tiles, depth, warpgroup_mma, prefetch, finish);
    }
  }

  // Both take the step, the address to copy to, and the barrier. `copy_b` copies this block's share of each tap.
  template <class CopyA, class CopyB>
  DEVICE void fill(int depth, CopyA copy_a, CopyB copy_b) {
    const u32 share = A_ROOM + (CLUSTER > 1 ? blockIdx.y * (TAP_BYTES / CLUSTER) : 0);
    const int early = has_started ? 0 : EARLY;
    if (early) {
      if (threadIdx.x == 0) _Pragma("unroll 1") for (int step = 0; step < EARLY; ++step) {
        expect_bytes(filled(step), A_BYTES + B_BYTES);
        copy_b(step, base + step * STAGE_BYTES + share, filled(step));
      }
      await_previous_kernel();
      has_started = true;
    }
    _Pragma("unroll 1") for (int step = 0; step < depth; ++step, advance()) {
      const u32 target = base + stage * STAGE_BYTES;
      const bool is_due = threadIdx.x == 0 && step >= early;
      await_barrier(emptied(stage), lap ^ 1);
      if (is_due) expect_bytes(filled(stage), A_BYTES + (has_b ? 0 : B_BYTES));
      if (!BY_THREADS) copy_a(step, target, filled(stage));
      if (is_due && !has_b) copy_b(step, target + share, filled(stage));
      if (BY_THREADS) copy_a(step, target, filled(stage)), arrive_after_copies(filled(stage));
    }
  }

  template <int STEPS, class Multiply, class Prefetch, class Finish>
  DEVICE void consume(u32 consumer, idx tiles, int depth, Multiply warpgroup_mma, Prefetch prefetch, Finish finish) {
    const int team = consumer / TEAM % TEAMS;
    member = consumer % TEAM;
    int turn = team ^ 1;
    if (team) skip(depth);
    _Pragma("unroll 1") for (idx tile = blockIdx.x + team * gridDim.x; tile < tiles; tile += TEAMS * gridDim.x) {
      prefetch(tile);
      Sum sums[BANDS][SUMS];
      UNROLL for (int band = 0; band < BANDS; ++band) LANES(SUMS) sums[band][lane] = 0, pin(sums[band][lane]);
      // A barrier tells only two laps apart, so a team must not look at one before its turn.
      if (TEAMS > 1) await_barrier(turn_of(team), turn), turn ^= 1;
      int previous = 0;
      _Pragma("unroll 1") for (int step = 0; step < depth; ++step, previous = stage, advance()) {
        await_barrier(filled(stage), lap);
        if (BY_THREADS) show_to_tensor_cores();
        multiply<STEPS>(sums, warpgroup_mma);
        await_warpgroup_mma<1>();
        if (step) release(previous);
      }
      __syncwarp();
      if (TEAMS > 1 && threadIdx.x % 32 == 0) arrive(turn_of(team ^ 1));
      await_warpgroup_mma<0>();
      UNROLL for (int band = 0; band < BANDS; ++band) LANES(SUMS) pin(sums[band][lane]);
      release(previous);
      finish(tile, sums);
      if (TEAMS > 1) skip(depth);
    }
  }

  template <int STEPS, class Multiply>
  DEVICE void multiply(Sum (&sums)[BANDS][SUMS], Multiply warpgroup_mma) {
    const u32 start = base + stage * STAGE_BYTES;
    const u64 a = Layout::of_pixels(start + member * Layout::corner(BANDS) * Layout::CHUNKS * 16);
    const u64 b = Layout::of_weights(start + A_ROOM);
    begin_warpgroup_mma();
    UNROLL for (int tap = 0; tap < Layout::TAPS; ++tap) UNROLL for (int step = 0; step < STEPS; ++step) LANES(BANDS)
      warpgroup_mma(sums[lane], moved(a, (Layout::corner(lane) + Layout::shift(tap)) * Layout::CHUNKS + 2 * step),
                    moved(b, tap * TAP_BYTES / 16 + 2 * step));
    commit_warpgroup_mma();
  }

  DEVICE void release(int at) {
    __syncwarp();
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x % 32 < CLUSTER) arrive_in_block(emptied(at), threadIdx.x % 32);
    } else if (threadIdx.x % 32 == 0) {
      arrive(emptied(at));
    }
  }

  DEVICE void skip(int count) {
    const u32 reached = stage + count;
    stage = reached % STAGES, lap ^= reached / STAGES & 1;
  }
};
#endif
