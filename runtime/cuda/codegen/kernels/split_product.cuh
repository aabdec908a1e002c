// The main loop of float32 products on tensor cores, at float32's accuracy.
//
// An operand x is high + low, where high is x rounded to tf32. Then a * b is high(a) * high(b), in tf32, plus the
// correction low(a) * b + a * low(b). That is 2^-11 of the whole, so bfloat16 is precise enough for it. Its two factors
// fill one word, so a tile of corrections is laid out like the tile of floats, and one instruction adds both terms.
//
// Tensor cores truncate their sums, which would shrink a long one. As Ootomo and Yokota (2022) advise, they only add up
// a few terms, here those of one stage, and ordinary additions keep the total.
#pragma once
#include "product.cuh"

// After the stages, shared memory holds two tiles of b's corrections, which take turns.
template <int ROWS, int COLUMNS, int STAGES, bool B_IS_NORMAL>
struct SplitProduct : Product<float, float, float, ROWS, COLUMNS, STAGES, 0> {
  static constexpr int SUMS = COLUMNS / 2, A_BYTES = ROWS * 128, B_BYTES = COLUMNS * 128;
  static constexpr int STAGE_BYTES = A_BYTES + B_BYTES, AHEAD = STAGES - 1;
  // The low part of a value below 2^-112 underflows, and a sum near float32's limit may have been cut short.
  static constexpr u32 LEAST_BITS = (127 - 112) << 23;
  static constexpr float GREATEST_SUM = 0x1p126f;

  struct Fragments { u32 high[4][4], corrections[4][4]; };

  // `least` follows the smallest magnitude, as twice its bits less one, so that zero counts as the largest.
  template <bool IS_A>
  static DEVICE void split(u32& word, u32& correction, u32& least) {
    const float whole = bit_cast<float>(word);
    if (IS_A || !B_IS_NORMAL) least = op::minimum(least, 2 * word - 1);
#ifdef HAS_WARPGROUPS
    word = to_tf32(word);
#else
    word = (word + 0x1000) & ~0x1fffu;
#endif
    const float low = whole - bit_cast<float>(word);
    correction = IS_A ? to_bf16_pair(low, whole) : to_bf16_pair(whole, low);
  }

  static DEVICE void split_a(Fragments& a, const u8* stage, u32& least) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    UNROLL for (int step = 0; step < 4; ++step)
      load_matrices(a.high[step], shared_address(stage) + swizzled(row, 2 * step + threadIdx.x % 32 / 16));
    UNROLL for (int step = 0; step < 4; ++step) LANES(4) split<true>(a.high[step][lane], a.corrections[step][lane], least);
  }

  // A thread splits the chunks that it copied.
  static DEVICE void split_b(u8* stage, u8* corrections, u32& least) {
    using Chunk = Vector<u32, 4>;
    constexpr int TURNS = 4 * COLUMNS / ROWS;
    Chunk high[TURNS];
    LANES(TURNS) high[lane] = *reinterpret_cast<Chunk*>(stage + A_BYTES + SplitProduct::copied_offset(lane));
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      Chunk pairs;
      LANES(4) split<false>(high[turn].items[lane], pairs.items[lane], least);
      *reinterpret_cast<Chunk*>(stage + A_BYTES + SplitProduct::copied_offset(turn)) = high[turn];
      *reinterpret_cast<Chunk*>(corrections + SplitProduct::copied_offset(turn)) = pairs;
    }
  }

  // The corrections come first, while the partial sums are too small to lose anything.
  template <class Multiply>
  static DEVICE void multiply(float (&sums)[SUMS], Fragments& a, u32 high, u32 corrections, Multiply warpgroup_mma) {
#ifdef HAS_WARPGROUPS
    float partial[SUMS];
    UNROLL for (int step = 0; step < 4; ++step) LANES(4) pin(a.high[step][lane]), pin(a.corrections[step][lane]);
    begin_warpgroup_mma();
    warpgroup_mma.start(partial, a.corrections[0], tile_descriptor(corrections));
    UNROLL for (int step = 1; step < 4; ++step)
      warpgroup_mma.add((bf16*)0, partial, a.corrections[step], tile_descriptor(corrections) + 2 * step);
    begin_warpgroup_mma();  // only instructions of one shape follow each other without a fence
    UNROLL for (int step = 0; step < 4; ++step)
      warpgroup_mma.add((tf32*)0, partial, a.high[step], tile_descriptor(high) + 2 * step);
    commit_warpgroup_mma();
    await_warpgroup_mma<0>();
    LANES(SUMS) pin(partial[lane]);
    LANES(SUMS) sums[lane] += partial[lane];
#else
    UNROLL for (int pair = 0; pair < COLUMNS / 16; ++pair) {
      float partial[8] = {};
      multiply_by_warp<bf16>(partial, a.corrections, corrections, pair);
      multiply_by_warp<tf32>(partial, a.high, high, pair);
      LANES(8) sums[8 * pair + lane] += partial[lane];
    }
#endif
  }

  template <class T>
  static DEVICE void multiply_by_warp(float (&partial)[8], const u32 (&a)[4][4], u32 tile, int pair) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = 0; step < 4; ++step) {
      u32 b[4];
      load_matrices(b, tile + swizzled(16 * pair + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      warp_mma((T*)0, (T*)0, partial, a[step], b[0], b[1]);
      warp_mma((T*)0, (T*)0, partial + 4, a[step], b[2], b[3]);
    }
  }

  // As Product::run. One half of the warps multiplies and then splits, and the other does the reverse, so that the
  // tensor cores always have work. Each turn starts with its own stage split and the next one in shared memory.
  template <bool B_IS_WEIGHT, int STEPS, class CopyA, class CopyB, class PrepareA, class Multiply>
  static DEVICE void run(float (&sums)[SUMS], u8* shared, int first, int count, CopyA copy_a, CopyB copy_b,
                         PrepareA prepare_a, Multiply warpgroup_mma) {
    const auto stage = [&](int tile) { return shared + u32(tile) % STAGES * STAGE_BYTES; };
    const auto corrections = [&](int tile) { return shared + STAGES * STAGE_BYTES + (tile & 1) * B_BYTES; };
    const auto copy = [&](int tile, u8* target) {
      if (tile < count) copy_a(first + tile, target), copy_b(first + tile, target + A_BYTES);
      commit_copies();
    };
    follow_previous_kernel();
    _Pragma("unroll 1") for (int tile = 0; tile < AHEAD; ++tile) copy(tile, stage(tile));
    LANES(SUMS) sums[lane] = 0;
    Fragments a;
    u32 least = ~0u;
    await_copies<AHEAD - 1>();
    if (count) prepare_a(first, stage(0)), split_b(stage(0), corrections(0), least);
    __syncthreads();
    const bool splits_first = threadIdx.x >= 128;
    if (count && !splits_first) split_a(a, stage(0), least);
    _Pragma("unroll 1") for (int tile = 0; tile < count; ++tile) {
      const bool has_next = tile + 1 < count;
      await_copies<AHEAD - 2>();
      if (has_next) prepare_a(first + tile + 1, stage(tile + 1));
      publish_tiles();
      if (STAGES == 3) copy(tile + AHEAD, stage(tile + AHEAD));  // the next turn already waits for it
      const auto advance = [&](int a_tile) {
        if (STAGES > 3) copy(tile + AHEAD, stage(tile + AHEAD));
        if (a_tile < count) split_a(a, stage(a_tile), least);
        if (has_next) split_b(stage(tile + 1), corrections(tile + 1), least);
      };
      if (splits_first) advance(tile);
      multiply(sums, a, shared_address(stage(tile)) + A_BYTES, shared_address(corrections(tile)), warpgroup_mma);
      if (!splits_first) advance(tile + 1);
    }
    // An operand that is infinite or NaN has NaN as its low part, and so shows in the sums.
    bool is_unusual = least < 2 * LEAST_BITS - 1;
    LANES(SUMS) is_unusual |= !(fabsf(sums[lane]) < GREATEST_SUM);
    if (!__syncthreads_or(is_unusual)) return;

    // Such a block starts again without tensor cores.
    LANES(SUMS) sums[lane] = 0;
    _Pragma("unroll 1") for (int tile = -1; tile < count; ++tile) {
      await_copies<0>();
      if (tile >= 0) prepare_a(first + tile, stage(tile));
      __syncthreads();
      copy(tile + 1, stage(tile + 1));
      _Pragma("unroll 1") for (int chunk = 0; chunk < 8 && tile >= 0; ++chunk)
        float_step<COLUMNS>(sums, stage(tile), stage(tile) + A_BYTES, chunk);
    }
  }
};
