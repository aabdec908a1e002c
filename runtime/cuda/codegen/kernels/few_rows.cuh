// A product of up to 16 rows with weights, whose time goes into reading those.
//
// The weights go straight from memory into registers, as the tensor cores' first operand. A block takes LINES * 8 of
// their rows, and its warps share the inner axis. A sum does not depend on its order, so a thread's SPAN neighbouring
// elements can stand for the scattered ones that the instruction expects.
#pragma once
#include "common.cuh"

template <int COUNT>
DEVICE void load_fragment(u32 (&words)[COUNT], const void* source, bool inside) {
  const auto loaded = load_words<4 * COUNT>(source, inside);
  LANES(COUNT) words[lane] = loaded.items[lane];
}

// A thread's span of one row of weights, as it is stored. What a type of weight leaves unused takes no register.
struct Held {
  u32 words[4];
  float scale, zero;
};

template <int BYTES>
DEVICE void hold(Held& held, const void* source, bool inside) {
  const auto loaded = load_words<BYTES>(source, inside);
  LANES(BYTES / 4) held.words[lane] = loaded.items[lane];
}

template <int BYTES, class Code, class R, int COUNT>
DEVICE void read_codes(R (&values)[COUNT], const Held& held) {
  typename Words<BYTES>::type words;
  LANES(BYTES / 4) words.items[lane] = held.words[lane];
  load(values, reinterpret_cast<const Code*>(&words), 0, true);
}

template <class T, int COUNT>
DEVICE void pack_fragment(u32 (&words)[COUNT], const float (&values)[2 * COUNT]) {
  LANES(COUNT) words[lane] = T::pair(values[2 * lane], values[2 * lane + 1]);
}

// Two nibbles are placed in the mantissas of a pair of float16 at once. Of each eight, i comes to lie beside i + 4.
template <bool SIGNED, int COUNT>
DEVICE void unpack_nibbles(u32 (&words)[COUNT], const Held& held, float scale, float zero) {
  const auto twice = [](float value) { return f16::pair(value, value); };
  constexpr u32 MINUS_ZERO = 0x80008000, TWO_TO_TEN = 0x64006400, TWO_TO_SIX = 0x54005400, FLIP = SIGNED * 0x80008;
  const u32 offsets[2] = {twice(-1024 - 8 * SIGNED - zero), twice(-64 - 8 * SIGNED - zero)};
  LANES(COUNT) {
    const int shift = lane % 2 * 4;
    const u32 word = held.words[lane / 4] >> lane % 4 / 2 * 8;
    const u32 placed = mask_and_flip(word, 0xf000f << shift, (shift ? TWO_TO_SIX : TWO_TO_TEN) | FLIP << shift);
    words[lane] = fma_f16_pair(fma_f16_pair(placed, 0x3c003c00, offsets[lane % 2]), twice(scale), MINUS_ZERO);
  }
}

// Puts the other operand in that order.
template <int COUNT>
DEVICE void interleave(u32 (&words)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT; at += 4) {
    const Vector<u16, 8> halves = bit_cast<Vector<u16, 8>>(Vector<u32, 4>{words[at], words[at + 1], words[at + 2], words[at + 3]});
    LANES(4) words[at + lane] = halves.items[lane] | u32(halves.items[lane + 4]) << 16;
  }
}

// GROUPS is the number of rows in eights, and AHEAD how many turns of weights are on their way at once.
template <class T, int WARPS, int LINES, int GROUPS, int SPAN, int TURNS, int AHEAD>
struct FewRows {
  static constexpr int WORDS = SPAN / 2;
  Held held[AHEAD][LINES];
  float sums[LINES / 2][GROUPS][4];

  static DEVICE idx piece(int turn) { return (turn * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4; }
  static DEVICE idx own_line() { return threadIdx.x % 32 / 4; }

  // Weights do not depend on the kernel before, so this comes ahead of the wait for it.
  template <class Fetch>
  DEVICE void begin(Fetch fetch) {
    release_next_kernel();
    UNROLL for (int turn = 0; turn < AHEAD; ++turn) fetch(piece(turn), held[turn]);
  }

  template <class Fetch, class Unpack, class Inputs>
  DEVICE void multiply(Fetch fetch, Unpack unpack, Inputs inputs) {
    UNROLL for (int pair = 0; pair < LINES / 2; ++pair) UNROLL for (int group = 0; group < GROUPS; ++group)
      LANES(4) sums[pair][group][lane] = 0;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      u32 w[LINES][WORDS];
      unpack(held[turn % AHEAD], w);
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        u32 x[WORDS];
        inputs(8 * group + own_line(), piece(turn), x);
        UNROLL for (int pair = 0; pair < LINES / 2; ++pair) UNROLL for (int at = 0; at < WORDS; at += 2) {
          const u32 a[4] = {w[2 * pair][at], w[2 * pair + 1][at], w[2 * pair][at + 1], w[2 * pair + 1][at + 1]};
          warp_mma((T*)0, (T*)0, sums[pair][group], a, x[at], x[at + 1]);
        }
      }
      if (turn + AHEAD < TURNS) fetch(piece(turn + AHEAD), held[turn % AHEAD]);
    }
  }

  // Line i belongs to matrix i % MATRICES. `write(row, column, values)` takes one sum from each matrix.
  template <int MATRICES, int ROWS, class Write>
  DEVICE void finish(u8* shared, Write write) {
    constexpr int COLUMNS = 8 * LINES / MATRICES;
    auto* partial = reinterpret_cast<float(*)[ROWS][8 * LINES]>(shared);
    UNROLL for (int line = 0; line < LINES; ++line) UNROLL for (int group = 0; group < GROUPS; ++group) LANES(2) {
      const int row = 8 * group + threadIdx.x % 4 * 2 + lane;
      if (row < ROWS) partial[threadIdx.x / 32][row][8 * line + own_line()] = sums[line / 2][group][line % 2 * 2 + lane];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < ROWS * COLUMNS; at += 32 * WARPS) {
      const int row = at / COLUMNS, column = at % COLUMNS;
      float values[MATRICES] = {};
      UNROLL for (int warp = 0; warp < WARPS; ++warp)
        LANES(MATRICES) values[lane] += partial[warp][row][(column / 8 * MATRICES + lane) * 8 + column % 8];
      write(row, column, values);
    }
  }
};
