// Attention for one head and 16 * WARPS queries, with the softmax computed on the fly.
#pragma once
#include "softmax.cuh"

// One head's operands, and the first query that a block takes of them.
template <class T>
struct Work {
  Rows<T> q, k, v;
  idx top;
};

// A turn takes KEYS keys, and the blocks of a cluster share the turns if SPLIT_K > 1.
// A PERSISTENT block takes work after work, and its last two turns fetch the start of the next.
template <class T, int HEAD, int VALUE_HEAD, int WARPS, int KEYS, int SPLIT_K, bool CAUSAL, bool SCALED, bool PADDED,
          bool PERSISTENT>
struct Attention {
  static constexpr int QUERIES = 16 * WARPS, THREADS = 32 * WARPS;
  using Q = Panels<QUERIES, HEAD>;
  using K = Panels<KEYS, HEAD>;
  using V = Panels<KEYS, VALUE_HEAD>;
  static constexpr int STAGE = K::BYTES + V::BYTES, SUMS = 8 * V::STEPS;

  Softmax<T, VALUE_HEAD, KEYS, CAUSAL, SCALED, PADDED> softmax;

  static DEVICE void fetch(const Work<T>& work, idx key, u32 stage, bool is_needed) {
    if (is_needed) {
      K::template copy<THREADS>(stage, work.k, key);
      V::template copy<THREADS>(stage + K::BYTES, work.v, key);
    }
    commit_copies();
  }

  // `queries` is for `Panels::fill`, or null if they are copied. `following()` is the block's next work, or has no keys.
  template <class Queries, class Score, class Write, class Following>
  DEVICE void run(Work<T> work, idx past, int round, u8* shared, Queries queries, Score score, Write write,
                  Following following) {
    const auto &q = work.q, &k = work.k;
    const u32 base = shared_address(shared), q_tile = base + round % 2 * Q::BYTES;
    const u32 stages = base + (1 + PERSISTENT) * Q::BYTES;
    const idx seen = CAUSAL ? op::minimum<idx>(k.count, work.top + QUERIES + past) : k.count;
    const idx first_key = SPLIT_K > 1 ? KEYS * blockIdx.y : 0, first_query = work.top + threadIdx.x / 32 * 16;
    const idx group_query = work.top + threadIdx.x / 128 * 64;
    Padding padding = {0, seen};  // apart from `seen`, from which the compiler may know that all turns are whole
    const idx& unpadded = padding.unpadded;
    softmax.start();

    if (round == 0) {
      follow_previous_kernel();
      if constexpr (IS_NULL<Queries>) Q::template copy<THREADS>(q_tile, q, work.top);
      fetch(work, first_key, stages, first_key < seen);
      fetch(work, first_key + SPLIT_K * KEYS, stages + STAGE, first_key + SPLIT_K * KEYS < seen);
      if constexpr (!IS_NULL<Queries>) Q::template fill<THREADS, T>(shared, work.top, q.count, queries);
    }
    if constexpr (PADDED) padding = softmax.padding_of(seen, score);
    // An even number of turns lets all work start in the first stage.
    const idx end = PERSISTENT ? (op::maximum<idx>(unpadded, 1) + 2 * KEYS - 1) / (2 * KEYS) * (2 * KEYS) : seen;
    int turn = 0;
    _Pragma("unroll 1") for (idx key = first_key; key < end; key += SPLIT_K * KEYS, turn ^= 1) {
      if (PADDED && !PERSISTENT && key >= unpadded) break;
      const u32 stage = stages + turn * STAGE;
      await_copies<1>();
      publish_tiles();
      const bool has_keys = !PERSISTENT || (key < seen && key < unpadded);
      if (has_keys && group_query < q.count && (!CAUSAL || key < group_query + 64 + past)) {
        float scores[KEYS / 2];
        multiply_keys(scores, q_tile, stage);
        if (softmax.weigh(scores, {q.count, k.count, past}, padding.plain, first_query, key, score)) softmax.rescale();
        add_values(scores, stage + K::BYTES);
      }
      __syncthreads();
      const idx later = key + 2 * SPLIT_K * KEYS;
      if constexpr (PERSISTENT)
        if (later >= end) {
          const Work<T> next = following();
          if (turn == 0 && next.k.count) Q::template copy<THREADS>(base + (round + 1) % 2 * Q::BYTES, next.q, next.top);
          fetch(next, turn * KEYS, stage, turn * KEYS < next.k.count);
          continue;
        }
      fetch(work, later, stage, later < seen && later < unpadded);
    }
    if constexpr (!PERSISTENT) {
      await_copies<0>();
      if (first_key >= seen || (PADDED && SPLIT_K > 1)) __syncthreads();  // copies must land before their space is reused
    }
    if constexpr (SPLIT_K > 1)
      if (!join_parts(shared)) return;
    softmax.finish(first_query, write);
  }

#ifdef HAS_WARPGROUPS
  DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 q_tile, u32 k_tile) {
    softmax.template multiply_keys<Q, K>(scores, q_tile + threadIdx.x / 128 * 64 * 128, k_tile);
    await_warpgroup_mma<0>();
    LANES(KEYS / 2) pin(scores[lane]);
  }

  DEVICE void add_values(const float (&scores)[KEYS / 2], u32 v_tile) {
    u32 weights[KEYS / 4];
    softmax.pack(weights, scores);
    softmax.add_values(weights, v_tile);
    await_warpgroup_mma<0>();
    LANES(SUMS) pin(softmax.sums[lane]);
  }

  // Returns whether this warp got the results of its rows.
  DEVICE bool join_parts(u8* shared) {
    float *sums = softmax.sums, *peak = softmax.peak, *total = softmax.total, *fade = softmax.fade;
    const bool owner = threadIdx.x / 32 % SPLIT_K == blockIdx.y;
    auto* mine = reinterpret_cast<Vector<float, 4>*>(shared) + threadIdx.x;
    if (!owner) {
      mine[0] = {peak[0], peak[1], total[0], total[1]};
      LANES(SUMS / 4)
        mine[(lane + 1) * THREADS] = {sums[4 * lane], sums[4 * lane + 1], sums[4 * lane + 2], sums[4 * lane + 3]};
    }
    sync_cluster();
    if (owner) _Pragma("unroll 1") for (int other = 1; other < SPLIT_K; ++other) {
      u32 words[SUMS / 4 + 1][4];
      LANES(SUMS / 4 + 1) load_from_block(words[lane], shared_address(mine + lane * THREADS), (blockIdx.y + other) % SPLIT_K);
      float theirs[2];
      LANES(2) {
        softmax.raise_peak(lane, bit_cast<float>(words[0][lane]));
        theirs[lane] = fast_exp(bit_cast<float>(words[0][lane]) - softmax.shift(lane));
        total[lane] += theirs[lane] * bit_cast<float>(words[0][2 + lane]);
      }
      LANES(SUMS)
        sums[lane] = sums[lane] * fade[lane / 2 % 2] + bit_cast<float>(words[lane / 4 + 1][lane % 4]) * theirs[lane / 2 % 2];
    }
    sync_cluster();
    return owner;
  }
#else
  DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 q_tile, u32 k_tile) {
    LANES(KEYS / 2) scores[lane] = 0;
    UNROLL for (int step = 0; step < K::STEPS; ++step)
      warp_step<T, T, KEYS>(scores, q_tile + step / 4 * Q::PANEL, k_tile + step / 4 * K::PANEL, step % 4);
  }

  DEVICE void add_values(const float (&weights)[KEYS / 2], u32 v_tile) {
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
      u32 packed[4], values[4];
      LANES(4) packed[lane] = T::pair(weights[8 * step + 2 * lane], weights[8 * step + 2 * lane + 1]);
      UNROLL for (int pair = 0; pair < V::STEPS; ++pair) {
        load_matrices<true>(values, v_tile + V::offset(16 * step + threadIdx.x % 16, 2 * pair + threadIdx.x % 32 / 16));
        warp_mma((T*)0, (T*)0, softmax.sums + 8 * pair, packed, values[0], values[1]);
        warp_mma((T*)0, (T*)0, softmax.sums + 8 * pair + 4, packed, values[2], values[3]);
      }
    }
  }

  DEVICE bool join_parts(u8*);
#endif
};
