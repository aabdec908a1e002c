// Attention for one head and 16 * WARPS queries, with the softmax computed on the fly.
#pragma once
#include "common.cuh"

constexpr int KEYS = 64;

template <class T>
struct Rows {
  T* first;
  idx stride;
  idx count;
};

// A tile in shared memory. Rows are padded to whole tensor-core steps, and by 16 bytes against bank conflicts.
template <int WIDTH>
struct Tile {
  static constexpr int STEPS = (WIDTH + 15) / 16, PITCH = STEPS * 32 + 16;

  template <int HEIGHT, int THREADS, class T>
  static DEVICE void copy(u32 tile, Rows<const T> rows, idx top) {
    constexpr int CHUNKS = 2 * STEPS;
    UNROLL for (int start = 0; start < HEIGHT * CHUNKS; start += THREADS) {
      const int at = start + threadIdx.x, row = at / CHUNKS, chunk = at % CHUNKS;
      if (HEIGHT * CHUNKS % THREADS == 0 || row < HEIGHT)
        copy_async(tile + row * PITCH + chunk * 16, rows.first + (top + row) * rows.stride + chunk * 8,
                   top + row < rows.count && chunk * 8 < WIDTH);
    }
  }
};

template <class Join>
DEVICE float across_quad(float value, Join join) { return across_team<4, 1, 32>(value, join); }

// `score(query, key, product)` applies the scale and the mask. With CAUSAL, query i sees the keys up to i + past.
template <class T, int HEAD, int VALUE_HEAD, int WARPS, bool CAUSAL, class Score>
DEVICE void attend(Rows<const T> q, Rows<const T> k, Rows<const T> v, Rows<T> out, idx top, idx past, u8* shared,
                   Score score) {
  using K = Tile<HEAD>;
  using V = Tile<VALUE_HEAD>;
  constexpr int QUERIES = 16 * WARPS, THREADS = 32 * WARPS, STAGE = KEYS * (K::PITCH + V::PITCH);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 q_tile = shared_address(shared), stages = q_tile + QUERIES * K::PITCH;
  const idx seen = CAUSAL ? op::minimum<idx>(k.count, top + QUERIES + past) : k.count;
  const idx first_query = top + 16 * warp;
  const auto fetch = [&](idx key) {
    const u32 stage = stages + key / KEYS % 2 * STAGE;
    K::template copy<KEYS, THREADS>(stage, k, key);
    V::template copy<KEYS, THREADS>(stage + KEYS * K::PITCH, v, key);
    commit_copies();
  };

  follow_previous_kernel();
  K::template copy<QUERIES, THREADS>(q_tile, q, top);
  fetch(0);
  u32 queries[K::STEPS][4];
  float sums[2 * V::STEPS][4] = {}, peak[2] = {-INFINITE, -INFINITE}, total[2] = {};

  for (idx key = 0; key < seen; key += KEYS) {
    await_copies<0>();
    __syncthreads();
    if (key + KEYS < seen) fetch(key + KEYS);
    if (key == 0) UNROLL for (int step = 0; step < K::STEPS; ++step)
      load_matrices(queries[step], q_tile + (16 * warp + lane % 16) * K::PITCH + step * 32 + lane / 16 * 16);
    if (first_query >= q.count || (CAUSAL && key > first_query + 15 + past)) continue;

    const u32 k_tile = stages + key / KEYS % 2 * STAGE, v_tile = k_tile + KEYS * K::PITCH;
    float scores[KEYS / 8][4] = {};
    UNROLL for (int step = 0; step < K::STEPS; ++step) UNROLL for (int pair = 0; pair < KEYS / 16; ++pair) {
      u32 keys[4];
      load_matrices(keys, k_tile + (16 * pair + lane / 16 * 8 + lane % 8) * K::PITCH + step * 32 + lane / 8 % 2 * 16);
      warp_mma((T*)0, (T*)0, scores[2 * pair], queries[step], keys[0], keys[1]);
      warp_mma((T*)0, (T*)0, scores[2 * pair + 1], queries[step], keys[2], keys[3]);
    }

    const bool whole = key + KEYS <= k.count && (!CAUSAL || key + KEYS - 1 <= first_query + past);
    const auto apply_scores = [&](bool inside) {
      UNROLL for (int group = 0; group < KEYS / 8; ++group) UNROLL for (int cell = 0; cell < 4; ++cell) {
        const idx query = op::minimum<idx>(first_query + lane / 4 + cell / 2 * 8, q.count - 1);
        const idx column = key + 8 * group + lane % 4 * 2 + cell % 2;
        const bool visible = inside || (column < k.count && (!CAUSAL || column <= query + past));
        scores[group][cell] = visible ? score(query, column, scores[group][cell]) : -INFINITE;
      }
    };
    whole ? apply_scores(true) : apply_scores(false);

    UNROLL for (int half = 0; half < 2; ++half) {
      float highest = peak[half];
      UNROLL for (int group = 0; group < KEYS / 8; ++group)
        highest = fmaxf(highest, fmaxf(scores[group][2 * half], scores[group][2 * half + 1]));
      highest = across_quad(highest, op::maximum_of());
      const float shift = highest == -INFINITE ? 0 : highest, fade = quick_exp(peak[half] - shift);
      peak[half] = highest;
      total[half] *= fade;
      UNROLL for (int cell = 2 * half; cell < 2 * half + 2; ++cell) {
        UNROLL for (int group = 0; group < KEYS / 8; ++group)
          total[half] += scores[group][cell] = quick_exp(scores[group][cell] - shift);
        UNROLL for (int group = 0; group < 2 * V::STEPS; ++group) sums[group][cell] *= fade;
      }
    }

    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
      const float(&left)[4] = scores[2 * step], (&right)[4] = scores[2 * step + 1];
      const u32 weights[4] = {T::pair(left[0], left[1]), T::pair(left[2], left[3]), T::pair(right[0], right[1]),
                              T::pair(right[2], right[3])};
      UNROLL for (int pair = 0; pair < V::STEPS; ++pair) {
        u32 values[4];
        load_matrices<true>(values, v_tile + (16 * step + lane % 16) * V::PITCH + pair * 32 + lane / 16 * 16);
        warp_mma((T*)0, (T*)0, sums[2 * pair], weights, values[0], values[1]);
        warp_mma((T*)0, (T*)0, sums[2 * pair + 1], weights, values[2], values[3]);
      }
    }
  }
  await_copies<0>();

  UNROLL for (int half = 0; half < 2; ++half) {
    const float all = across_quad(total[half], op::add_of()), scale = all == 0 ? 0 : 1 / all;  // a row may see no key
    const idx query = first_query + lane / 4 + 8 * half;
    if (query < q.count) UNROLL for (int group = 0; group < VALUE_HEAD / 8; ++group) {
      const float pair[2] = {sums[group][2 * half] * scale, sums[group][2 * half + 1] * scale};
      store(out.first, query * out.stride + 8 * group + lane % 4 * 2, pair);
    }
  }
}
