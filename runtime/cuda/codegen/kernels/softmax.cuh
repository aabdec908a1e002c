// What the attention kernels share: their tiles, and a softmax that takes KEYS keys in each turn.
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

// HEIGHT rows of WIDTH elements in shared memory, as swizzled panels of 64 columns.
template <int HEIGHT, int WIDTH>
struct Panels {
  static constexpr int COUNT = (WIDTH + 63) / 64, STEPS = (WIDTH + 15) / 16, PANEL = HEIGHT * 128, BYTES = COUNT * PANEL;
  // The products read no more of the last panel than these.
  static constexpr int LAST_COLUMNS = 16 * STEPS - 64 * (COUNT - 1);

  static DEVICE u32 offset(int row, int chunk) { return chunk / 8 * PANEL + swizzled(row, chunk % 8); }

  template <int THREADS, class T>
  static DEVICE void copy(u32 tile, Rows<T> rows, idx top) {
    UNROLL for (int panel = 0; panel < COUNT; ++panel) {
      const int across = panel + 1 < COUNT || LAST_COLUMNS > 32 ? 8 : LAST_COLUMNS / 8, down = THREADS / across;
      UNROLL for (int first = 0; first < HEIGHT; first += down) {
        const int row = first + threadIdx.x / across, chunk = 8 * panel + threadIdx.x % across;
        if (down <= HEIGHT || row < HEIGHT)
          copy_async(tile + offset(row, chunk), rows.first + (top + row) * rows.stride + chunk * 8,
                     top + row < rows.count && chunk * 8 < WIDTH);
      }
    }
  }

  // `compute(row, chunk, values)` gives eight elements of one of the `count` rows that exist.
  template <int THREADS, class T, class Compute>
  static DEVICE void fill(u8* tile, idx top, idx count, Compute compute) {
    constexpr int TURNS = HEIGHT * 8 / THREADS;
    const int row = threadIdx.x % THREADS / 8;
    _Pragma("unroll 1") for (int panel = 0; panel < COUNT; ++panel) {
      const int chunk = 8 * panel + threadIdx.x % 8;
      float values[TURNS][8] = {};
      if (chunk * 8 < WIDTH) LANES(TURNS)
        compute(op::minimum<idx>(top + row + lane * (THREADS / 8), count - 1), chunk, values[lane]);
      LANES(TURNS) store(reinterpret_cast<T*>(tile + offset(row + lane * (THREADS / 8), chunk)), 0, values[lane]);
    }
  }
};

// In causal attention, query i sees the keys up to i + past.
struct Extent {
  idx queries, keys, past;
};

// No mask changes the scores of the keys before `plain`, and those from `unpadded` on get no weight.
struct Padding {
  idx plain, unpadded;
};

// `score(query, pair, whole, products)` scales and masks the products with two keys, which exist if `whole`.
// If SCALED, it only multiplies them by `factor`, which then joins the exponential's own multiplication.
// If PADDED, all queries have the same mask, and a positive `factor` is all that the keys outside it get.
template <class T, int VALUE_HEAD, int KEYS, bool CAUSAL, bool SCALED, bool PADDED>
struct Softmax {
  using V = Panels<KEYS, VALUE_HEAD>;
  static constexpr int SUMS = 8 * V::STEPS;  // those of the columns that exist, in steps of 16
  static constexpr float SLACK = 4, MASKED = -1e30f;

  // A thread holds two of its warp's rows; the four threads of a quad share them.
  float factor;
  float sums[32 * V::COUNT];  // whole panels, as the products name them all; those past SUMS take no register
  float peak[2], total[2], fade[2];

  DEVICE void start() {
    LANES(32 * V::COUNT) sums[lane] = 0;
    LANES(2) peak[lane] = -INFINITE, total[lane] = 0;
  }

  // Masked keys at the end get no weight, unless all are masked. Looking also brings the mask into the cache.
  template <class Score>
  DEVICE Padding padding_of(idx keys, Score score) const {
    idx plain = factor > 0 ? keys + KEYS : 0, end = 0;
    _Pragma("unroll 4") for (idx pair = threadIdx.x % 32; 2 * pair < keys; pair += 32) {
      float biases[2] = {};
      score(0, pair, false, biases);
      LANES(2) if (const idx key = 2 * pair + lane; key < keys) {
        if (biases[lane] != 0) plain = op::minimum(plain, key);
        if (!(biases[lane] < MASKED)) end = key + 1;
      }
    }
    // The last shuffles tell the compiler that a warp agrees.
    plain = __shfl_sync(~0u, across_team<32, 1, 32>(plain, op::minimum_of()), 0);
    end = __shfl_sync(~0u, across_team<32, 1, 32>(end, op::maximum_of()), 0);
    return {plain, end ? end : keys};
  }

  DEVICE float shift(int half) const { return peak[half] == -INFINITE ? 0 : peak[half]; }

  // Moves the running maximum of a row. Its sums are then due to be multiplied by `fade`.
  DEVICE void raise_peak(int half, float candidate) {
    const float before = peak[half];
    peak[half] = fmaxf(before, candidate);
    fade[half] = fast_exp(before - shift(half));
    total[half] *= fade[half];
  }
  DEVICE void rescale() { LANES(SUMS) sums[lane] *= fade[lane / 2 % 2]; }

  template <class Apply>
  static DEVICE void for_each_pair(float (&scores)[KEYS / 2], Extent extent, idx first_query, idx key, Apply apply) {
    UNROLL for (int at = 0; at < KEYS / 2; at += 2)
      apply(op::minimum<idx>(first_query + threadIdx.x % 32 / 4 + at / 2 % 2 * 8, extent.queries - 1),
            key / 2 + at / 4 * 4 + threadIdx.x % 4, scores + at);
  }

  // Turns a warp's products into weights, and returns whether `rescale` is due. A peak is raised only once some weight
  // would exceed e^SLACK, so most turns rescale nothing.
  template <class Score>
  DEVICE bool weigh(float (&scores)[KEYS / 2], Extent extent, idx plain, idx first_query, idx key, Score score) {
    const bool is_plain = SCALED || (PADDED && key + KEYS <= plain);
    const bool is_whole = key + KEYS <= extent.keys && (!CAUSAL || key + KEYS - 1 <= first_query + extent.past);
    if (!is_plain && is_whole)
      for_each_pair(scores, extent, first_query, key, [&](idx query, idx pair, float* two) { score(query, pair, true, two); });
    if (!is_plain && !is_whole)
      for_each_pair(scores, extent, first_query, key, [&](idx query, idx pair, float* two) { score(query, pair, false, two); });
    if (!is_whole) for_each_pair(scores, extent, first_query, key, [&](idx query, idx pair, float* two) {
      LANES(2) if (2 * pair + lane >= extent.keys || (CAUSAL && 2 * pair + lane > query + extent.past)) two[lane] = -INFINITE;
    });

    const float scale = is_plain ? factor : 1;
    float highest[2] = {scores[0], scores[2]};
    LANES(KEYS / 2) if (lane != 0 && lane != 2) highest[lane / 2 % 2] = fmaxf(highest[lane / 2 % 2], scores[lane]);
    LANES(2) highest[lane] *= scale;
    const bool is_raised = __any_sync(~0u, fmaxf(highest[0] - peak[0], highest[1] - peak[1]) > SLACK);
    if (is_raised) LANES(2) raise_peak(lane, across_team<4, 1, 32>(highest[lane], op::maximum_of()));

    // A mask can be so large that it must cancel before any multiplication.
    if (!is_plain) LANES(KEYS / 2) scores[lane] -= shift(lane / 2 % 2);
    LANES(KEYS / 2) {
      scores[lane] = fast_exp2(fmaf(scores[lane], scale * LOG2_E, is_plain ? shift(lane / 2 % 2) * -LOG2_E : 0));
      total[lane / 2 % 2] += scores[lane];
    }
    return is_raised;
  }

  // `write(query, piece, values)` takes eight results in each group of 32, of this query and the eighth after it.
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
  // These two only start their products. `q_rows` is the warpgroup's own in the first panel of Q.
  template <class Q, class K>
  static DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 q_rows, u32 k_tile) {
    const u64 a = tile_descriptor(q_rows), b = tile_descriptor(k_tile);
    begin_warpgroup_mma();
    UNROLL for (int step = 0; step < K::STEPS; ++step)
      warpgroup_mma((T*)0, scores, moved(a, (step / 4 * Q::PANEL + step % 4 * 32) / 16),
                    moved(b, (step / 4 * K::PANEL + step % 4 * 32) / 16), step > 0);
    commit_warpgroup_mma();
  }

  DEVICE void add_values(const u32 (&weights)[KEYS / 4], u32 v_tile) {
    const u64 b = tile_descriptor(v_tile);
    begin_warpgroup_mma();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) LANES(V::COUNT) {
      const u64 rows = moved(b, (lane * V::PANEL + step * 16 * 128) / 16);
      if (lane + 1 < V::COUNT) warpgroup_mma_by_columns<64>((T*)0, sums + 32 * lane, weights + 4 * step, rows);
      else warpgroup_mma_by_columns<V::LAST_COLUMNS>((T*)0, sums + 32 * lane, weights + 4 * step, rows);
    }
    commit_warpgroup_mma();
  }

  DEVICE void pack(u32 (&weights)[KEYS / 4], const float (&scores)[KEYS / 2]) {
    LANES(KEYS / 4) weights[lane] = T::pair(scores[2 * lane], scores[2 * lane + 1]), pin(weights[lane]);
    LANES(SUMS) pin(sums[lane]);
  }
#endif
};
