// Attention for one head and 16 * WARPS queries, with the softmax computed on the fly.
#pragma once
#include "tiles.cuh"

template <class T> constexpr bool IS_NULL = false;
template <> constexpr bool IS_NULL<decltype(nullptr)> = true;

template <class T>
struct Rows {
  const T* first;
  idx stride;
  idx count;
};

// One head's operands, and the first query that a block takes of them.
template <class T>
struct Work {
  Rows<T> q, k, v;
  idx top;
};

// HEIGHT rows of WIDTH elements in shared memory, as swizzled panels of 64 columns.
template <int HEIGHT, int WIDTH>
struct Panels {
  static constexpr int COUNT = (WIDTH + 63) / 64, STEPS = (WIDTH + 15) / 16, PANEL = HEIGHT * 128, BYTES = COUNT * PANEL;

  static DEVICE u32 offset(int row, int chunk) { return chunk / 8 * PANEL + swizzled(row, chunk % 8); }

  template <int THREADS, class T>
  static DEVICE void copy(u32 tile, Rows<T> rows, idx top) {
    UNROLL for (int panel = 0; panel < COUNT; ++panel) UNROLL for (int turn = 0; turn < HEIGHT * 8 / THREADS; ++turn) {
      const int row = threadIdx.x / 8 + turn * (THREADS / 8), chunk = 8 * panel + threadIdx.x % 8;
      copy_async(tile + offset(row, chunk), rows.first + (top + row) * rows.stride + chunk * 8,
                 top + row < rows.count && chunk * 8 < WIDTH);
    }
  }

  // `compute(row, chunk, values)` gives eight elements of a row that exists.
  template <int THREADS, class T, class Compute>
  static DEVICE void fill(u8* tile, Rows<T> rows, idx top, Compute compute) {
    constexpr int TURNS = HEIGHT * 8 / THREADS;
    _Pragma("unroll 1") for (int panel = 0; panel < COUNT; ++panel) {
      const int chunk = 8 * panel + threadIdx.x % 8;
      float values[TURNS][8] = {};
      if (chunk * 8 < WIDTH) LANES(TURNS)
        compute(op::minimum<idx>(top + threadIdx.x / 8 + lane * (THREADS / 8), rows.count - 1), chunk, values[lane]);
      LANES(TURNS) store(reinterpret_cast<T*>(tile + offset(threadIdx.x / 8 + lane * (THREADS / 8), chunk)), 0, values[lane]);
    }
  }
};

// A turn takes KEYS keys, and the blocks of a cluster share the turns if SPLIT_K > 1.
// With CAUSAL, query i sees the keys up to i + past. If SCALED, the scores are only multiplied by a positive `factor`,
// which then joins the exponential's own multiplication. If PADDED, all queries have the same mask.
// A PERSISTENT block takes work after work, and its last two turns fetch the start of the next.
template <class T, int HEAD, int VALUE_HEAD, int WARPS, int KEYS, int SPLIT_K, bool CAUSAL, bool SCALED, bool PADDED,
          bool PERSISTENT>
struct Attention {
  static constexpr int QUERIES = 16 * WARPS, THREADS = 32 * WARPS;
  using Q = Panels<QUERIES, HEAD>;
  using K = Panels<KEYS, HEAD>;
  using V = Panels<KEYS, VALUE_HEAD>;
  static constexpr int STAGE = K::BYTES + V::BYTES, SUMS = 32 * V::COUNT;
  static constexpr float SLACK = 4, MASKED = -1e30f;

  // A thread holds two of its warp's rows; the four threads of a quad share them.
  float factor;
  float sums[SUMS], peak[2], total[2];

  static DEVICE void fetch(const Work<T>& work, idx key, u32 stage, bool is_needed) {
    if (is_needed) {
      K::template copy<THREADS>(stage, work.k, key);
      V::template copy<THREADS>(stage + K::BYTES, work.v, key);
    }
    commit_copies();
  }

  // `score(query, pair, whole, products)` scales and masks the products with two keys, which exist if `whole`.
  // `write(query, piece, values)` takes eight results in each group of 32, of this query and the eighth after it.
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
    idx unpadded = seen;  // apart from `seen`, from which the compiler may know that all turns are whole
    LANES(SUMS) sums[lane] = 0;
    LANES(2) peak[lane] = -INFINITE, total[lane] = 0;

    if (round == 0) {
      follow_previous_kernel();
      if constexpr (IS_NULL<Queries>) Q::template copy<THREADS>(q_tile, q, work.top);
      fetch(work, first_key, stages, first_key < seen);
      fetch(work, first_key + SPLIT_K * KEYS, stages + STAGE, first_key + SPLIT_K * KEYS < seen);
      if constexpr (!IS_NULL<Queries>) Q::template fill<THREADS>(shared, q, work.top, queries);
    }
    if constexpr (PADDED) unpadded = without_padding(seen, score);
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
        const auto apply = [&](bool whole) {
          UNROLL for (int at = 0; at < KEYS / 2; at += 2) {
            const idx query = op::minimum<idx>(first_query + threadIdx.x % 32 / 4 + at / 2 % 2 * 8, q.count - 1);
            const idx pair = key / 2 + at / 4 * 4 + threadIdx.x % 4;
            if (!SCALED) score(query, pair, whole, scores + at);
            if (!whole) LANES(2)
              if (2 * pair + lane >= k.count || (CAUSAL && 2 * pair + lane > query + past)) scores[at + lane] = -INFINITE;
          }
        };
        key + KEYS <= k.count && (!CAUSAL || key + KEYS - 1 <= first_query + past) ? apply(true) : apply(false);
        exponentiate(scores);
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
    finish(first_query, write);
  }

  // Masked keys at the end get no weight, unless all are masked. Looking also brings the mask into the cache.
  template <class Score>
  static DEVICE idx without_padding(idx keys, Score score) {
    idx end = 0;
    _Pragma("unroll 4") for (idx pair = threadIdx.x % 32; 2 * pair < keys; pair += 32) {
      float biases[2] = {};
      score(0, pair, false, biases);
      LANES(2) if (2 * pair + lane < keys && !(biases[lane] < MASKED)) end = 2 * pair + lane + 1;
    }
    end = __shfl_sync(~0u, across_team<32, 1, 32>(end, op::maximum_of()), 0);  // tells the compiler that a warp agrees
    return end ? end : keys;
  }

  DEVICE float weight(float difference) const { return fast_exp2(difference * (factor * LOG2_E)); }

  // Moves the running maximum of a row. Returns the factor that this applies to what was summed so far.
  DEVICE float raise_peak(int half, float candidate, float& shift) {
    const float highest = fmaxf(peak[half], candidate);
    shift = highest == -INFINITE ? 0 : highest;
    const float fade = weight(peak[half] - shift);
    peak[half] = highest;
    total[half] *= fade;
    return fade;
  }

  // A peak is raised only once some weight would exceed e^SLACK, so most turns rescale nothing.
  DEVICE void exponentiate(float (&scores)[KEYS / 2]) {
    float highest[2] = {-INFINITE, -INFINITE}, shift[2], fade[2];
    LANES(KEYS / 2) highest[lane / 2 % 2] = fmaxf(highest[lane / 2 % 2], scores[lane]);
    LANES(2) shift[lane] = peak[lane] == -INFINITE ? 0 : peak[lane];
    if (__any_sync(~0u, fmaxf(highest[0] - peak[0], highest[1] - peak[1]) * factor > SLACK)) {
      LANES(2) fade[lane] = raise_peak(lane, across_team<4, 1, 32>(highest[lane], op::maximum_of()), shift[lane]);
      LANES(SUMS) sums[lane] *= fade[lane / 2 % 2];
    }
    const float rate = factor * LOG2_E;
    LANES(KEYS / 2) {
      const float own = shift[lane / 2 % 2];
      scores[lane] = SCALED ? fast_exp2(fmaf(scores[lane], rate, -own * rate)) : weight(scores[lane] - own);
      total[lane / 2 % 2] += scores[lane];
    }
  }

  template <class Write>
  DEVICE void finish(idx first_query, Write write) {
    constexpr int GROUPS = (VALUE_HEAD + 31) / 32;
    const int quad = threadIdx.x % 4;
    Vector<T, 8> results[2][GROUPS];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float all = across_team<4, 1, 32>(total[half], op::add_of());
      const float scale = all == 0 ? 0 : fast_reciprocal(all);  // a row may see no key
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        // The quad transposes its pairs, so that each thread has eight neighbours to store at once.
        Vector<u32, 4> pairs;
        LANES(4) {
          const float* pair = sums + 16 * group + 4 * lane + 2 * half;
          pairs.items[lane] = T::pair(pair[0] * scale, pair[1] * scale);
        }
        UNROLL for (int bit = 1; bit <= 2; bit *= 2) LANES(4) if (!(lane & bit)) {
          u32 &low = pairs.items[lane], &high = pairs.items[lane | bit];
          const u32 received = __shfl_xor_sync(~0u, quad & bit ? low : high, bit);
          low = quad & bit ? received : low, high = quad & bit ? high : received;
        }
        results[half][group] = bit_cast<Vector<T, 8>>(pairs);
      }
    }
    write(first_query + threadIdx.x % 32 / 4, quad, results);
  }

#ifdef HAS_WARPGROUPS
  DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 q_tile, u32 k_tile) {
    const u64 a = tile_descriptor(q_tile + threadIdx.x / 128 * 64 * 128), b = tile_descriptor(k_tile);
    begin_warpgroup_mma();
    UNROLL for (int step = 0; step < K::STEPS; ++step) LANES(KEYS / 64)
      warpgroup_mma_64((T*)0, scores + 32 * lane, a + (step / 4 * Q::PANEL + step % 4 * 32) / 16,
                       b + (step / 4 * K::PANEL + lane * 64 * 128 + step % 4 * 32) / 16, step > 0);
    commit_warpgroup_mma();
    await_warpgroup_mma<0>();
    LANES(KEYS / 2) pin(scores[lane]);
  }

  DEVICE void add_values(const float (&weights)[KEYS / 2], u32 v_tile) {
    u32 packed[KEYS / 4];
    LANES(KEYS / 4) packed[lane] = T::pair(weights[2 * lane], weights[2 * lane + 1]), pin(packed[lane]);
    LANES(SUMS) pin(sums[lane]);
    begin_warpgroup_mma();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) UNROLL for (int panel = 0; panel < V::COUNT; ++panel)
      warpgroup_mma_64_by_columns((T*)0, sums + 32 * panel, packed + 4 * step,
                                  tile_descriptor(v_tile + panel * V::PANEL + step * 16 * 128));
    commit_warpgroup_mma();
    await_warpgroup_mma<0>();
    LANES(SUMS) pin(sums[lane]);
  }

  // Returns whether this warp got the results of its rows.
  DEVICE bool join_parts(u8* shared) {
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
      float fade[2], theirs[2];
      LANES(2) {
        float shift;
        fade[lane] = raise_peak(lane, bit_cast<float>(words[0][lane]), shift);
        theirs[lane] = weight(bit_cast<float>(words[0][lane]) - shift);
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
        warp_mma((T*)0, (T*)0, sums + 8 * pair, packed, values[0], values[1]);
        warp_mma((T*)0, (T*)0, sums + 8 * pair + 4, packed, values[2], values[3]);
      }
    }
  }

  DEVICE bool join_parts(u8*);
#endif
};
