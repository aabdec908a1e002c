// Attention for the one query of a decoder's step, whose time goes into reading the keys and the values.
//
// A block takes up to eight query heads that share their keys. Its warps, and the blocks of its cluster, take turns at
// 16 keys each. Those go straight from memory into the tensor cores' registers, in any order that both operands share.
#pragma once
#include "common.cuh"

// One head's rows. The row at `fresh`, unless that is negative, is computed by this kernel.
template <class T>
struct Cached {
  const T* first;
  idx stride;
  idx fresh;
};

template <class T, int HEAD, int VALUE_HEAD, int QUERIES, int WARPS, int SPLIT_K>
struct SingleQuery {
  static constexpr int THREADS = 32 * WARPS, STEP = 16 * WARPS * SPLIT_K;
  static constexpr int K_PARTS = (HEAD + 31) / 32, V_PARTS = (VALUE_HEAD + 63) / 64;
  static constexpr int AHEAD = HEAD + VALUE_HEAD <= 128 ? 2 : 1, PREFETCHED = 4;
  using Eight = Vector<u32, 4>;
  using Four = Vector<float, 4>;

  struct Turn {
    Eight k[2][K_PARTS], v[4][V_PARTS];
  };
  // One query's sums over some of the keys. The last of them holds the peak and the total.
  using Partial = Four[VALUE_HEAD / 4 + 1];
  struct Shared {
    Eight q[QUERIES][HEAD / 8], k[HEAD / 8], v[VALUE_HEAD / 8];
    Partial of_warps[WARPS][QUERIES], of_blocks[SPLIT_K][QUERIES];
  };

  Cached<T> k, v;
  idx count;
  Shared& shared;
  Turn held[AHEAD];
  Eight q[K_PARTS];
  float sums[V_PARTS][4][4], peak, total;

  static DEVICE int quad() { return threadIdx.x % 32 / 4; }
  static DEVICE int member() { return threadIdx.x % 4; }
  static DEVICE idx first_key() { return 16 * (threadIdx.x / 32 * SPLIT_K + (SPLIT_K > 1 ? blockIdx.y : 0)); }

  // Starts the first loads. Where the kernel before writes none of that memory, this comes ahead of the wait for it.
  DEVICE void begin() {
    UNROLL for (int turn = 0; turn < AHEAD; ++turn) fetch(held[turn], first_key() + turn * STEP);
    const idx key = first_key() + (AHEAD + threadIdx.x % PREFETCHED) * STEP;
    if (threadIdx.x % 32 < PREFETCHED && key + 16 <= count) {
      if (k.stride == HEAD) prefetch_to_l2(k.first + key * HEAD, 32 * HEAD);
      if (v.stride == VALUE_HEAD) prefetch_to_l2(v.first + key * VALUE_HEAD, 32 * VALUE_HEAD);
    }
#ifdef HAS_WARPGROUPS
    if constexpr (SPLIT_K > 1) sync_cluster();  // a block must have started before another writes to it
#endif
  }

  // Each `compute(piece, values)` gives eight elements. They run in different warps, so that their loads overlap.
  template <class Query, class Key, class Value>
  DEVICE void stage(Query compute_q, Key compute_k, Value compute_v) {
    const int warp = threadIdx.x / 32, piece = threadIdx.x % 32;
    float values[8];
    if (warp == 0 && k.fresh >= 0 && piece < HEAD / 8) {
      compute_k(piece, values);
      store(reinterpret_cast<T*>(shared.k), 8 * piece, values);
    }
    if (warp == 1 && v.fresh >= 0 && piece < VALUE_HEAD / 8) {
      compute_v(piece, values);
      store(reinterpret_cast<T*>(shared.v), 8 * piece, values);
    }
    if (warp >= 2) for (int at = threadIdx.x - 64; at < QUERIES * HEAD / 8; at += THREADS - 64) {
      compute_q(at / (HEAD / 8), at % (HEAD / 8), values);
      store(reinterpret_cast<T*>(shared.q), 8 * at, values);
    }
    __syncthreads();
    LANES(K_PARTS) {
      const int own = 4 * lane + member();
      q[lane] = quad() < QUERIES && own < HEAD / 8 ? shared.q[quad()][own] : Eight{};
    }
  }

  // `score` is as for Attention. `write(query, piece, values)` takes four results.
  template <class Score, class Write>
  DEVICE void run(Score score, Write write) {
    peak = -INFINITE;
    total = 0;
    UNROLL for (int part = 0; part < V_PARTS; ++part) LANES(16) sums[part][lane / 4][lane % 4] = 0;
    _Pragma("unroll 1") for (idx start = first_key(); start < count; start += AHEAD * STEP)
      UNROLL for (int turn = 0; turn < AHEAD; ++turn)
        if (const idx key = start + turn * STEP; key < count) {
          weigh(held[turn], key, score);
          fetch(held[turn], key + AHEAD * STEP);
        }
    publish();
    finish(write);
  }

  // Calls `each(words, row, piece)` for what this thread holds of a turn's keys, and likewise of its values.
  template <class Each>
  static DEVICE void each_key(Turn& turn, idx key, Each each) {
    UNROLL for (int half = 0; half < 2; ++half)
      LANES(K_PARTS) each(turn.k[half][lane], key + 8 * half + quad(), 4 * lane + member());
  }
  template <class Each>
  static DEVICE void each_value(Turn& turn, idx key, Each each) {
    UNROLL for (int row = 0; row < 4; ++row)
      LANES(V_PARTS) each(turn.v[row][lane], key + row / 2 * 8 + 2 * member() + row % 2, 8 * lane + quad());
  }

  DEVICE void fetch(Turn& turn, idx key) {
    each_key(turn, key, [&](Eight& words, idx row, int piece) {
      words = load_words<16>(k.first + row * k.stride + 8 * piece, row < count && row != k.fresh && piece < HEAD / 8);
    });
    each_value(turn, key, [&](Eight& words, idx row, int piece) {
      words = load_words<16>(v.first + row * v.stride + 8 * piece, row < count && row != v.fresh && piece < VALUE_HEAD / 8);
    });
  }

  template <class Score>
  DEVICE void weigh(Turn& turn, idx key, Score score) {
    if (uidx(k.fresh - key) < 16) each_key(turn, key, [&](Eight& words, idx row, int piece) {
      if (row == k.fresh && row < count && piece < HEAD / 8) words = shared.k[piece];
    });
    if (uidx(v.fresh - key) < 16) each_value(turn, key, [&](Eight& words, idx row, int piece) {
      if (row == v.fresh && row < count && piece < VALUE_HEAD / 8) words = shared.v[piece];
    });
    float scores[2][4] = {}, highest = peak;
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int part = 0; part < K_PARTS; ++part) UNROLL for (int at = 0; at < 4; at += 2) {
        const u32 queries[4] = {q[part].items[at], 0, q[part].items[at + 1], 0};
        warp_mma((T*)0, (T*)0, scores[half], queries, turn.k[half][part].items[at], turn.k[half][part].items[at + 1]);
      }
      const idx pair = key / 2 + 4 * half + member();
      score(op::minimum(quad(), QUERIES - 1), pair, false, scores[half]);
      LANES(2) {
        if (2 * pair + lane >= count) scores[half][lane] = -INFINITE;
        highest = fmaxf(highest, scores[half][lane]);
      }
    }
    highest = across_team<4, 1, 32>(highest, op::maximum_of());
    const float shift = finite_or_zero(highest), fade = fast_exp(peak - shift);
    peak = highest;
    total *= fade;
    LANES(4) total += scores[lane / 2][lane % 2] = fast_exp(scores[lane / 2][lane % 2] - shift);
    add_values(turn, T::pair(scores[0][0], scores[0][1]), T::pair(scores[1][0], scores[1][1]), fade);
  }

  // The product is transposed, so a thread sums for other queries than the one that it has scored.
  DEVICE void add_values(const Turn& turn, u32 first_weights, u32 last_weights, float fade) {
    float fades[2];
    LANES(2) fades[lane] = __shfl_sync(~0u, fade, 4 * (2 * member() + lane));
    UNROLL for (int part = 0; part < V_PARTS; ++part) UNROLL for (int word = 0; word < 4; ++word) {
      u32 values[4];
      LANES(2) {
        const u32 even = turn.v[2 * lane][part].items[word], odd = turn.v[2 * lane + 1][part].items[word];
        values[2 * lane] = (even & 0xffff) | odd << 16;
        values[2 * lane + 1] = even >> 16 | (odd & 0xffff0000);
      }
      LANES(4) sums[part][word][lane] *= fades[lane % 2];
      warp_mma((T*)0, (T*)0, sums[part][word], values, first_weights, last_weights);
    }
  }

  DEVICE void publish() {
    auto& mine = shared.of_warps[threadIdx.x / 32];
    total = across_team<4, 1, 32>(total, op::add_of());
    if (quad() < QUERIES && member() == 0) mine[quad()][VALUE_HEAD / 4] = {peak, total, 0, 0};
    UNROLL for (int side = 0; side < 2; ++side) UNROLL for (int part = 0; part < V_PARTS; ++part) LANES(2) {
      const int query = 2 * member() + side, piece = 16 * part + 2 * quad() + lane;
      const float *low = sums[part][2 * lane] + side, *high = sums[part][2 * lane + 1] + side;
      if (query < QUERIES && piece < VALUE_HEAD / 4) mine[query][piece] = {low[0], low[2], high[0], high[2]};
    }
    __syncthreads();
  }

  template <class Write>
  DEVICE void finish(Write write) {
    const auto normalized = [&](int query, int piece, Four values, Four scale) {
      const float factor = scale.items[1] == 0 ? 0 : fast_reciprocal(scale.items[1]);  // a query may see no key
      LANES(4) values.items[lane] *= factor;
      write(query, piece, values.items);
    };
    if constexpr (SPLIT_K == 1) join<WARPS>(shared.of_warps, normalized);
#ifdef HAS_WARPGROUPS
    if constexpr (SPLIT_K > 1) {
      join<WARPS>(shared.of_warps, [&](int query, int piece, Four values, Four scale) {
        Four* target = shared.of_blocks[blockIdx.y][query];
        store_to_block(bit_cast<Eight>(values).items, shared_address(target + piece), 0);
        if (piece == 0) store_to_block(bit_cast<Eight>(scale).items, shared_address(target + VALUE_HEAD / 4), 0);
      });
      __syncthreads();
      sync_cluster();
      if (blockIdx.y == 0) join<SPLIT_K>(shared.of_blocks, normalized);
    }
#endif
  }

  template <int COUNT, class Take>
  static DEVICE void join(const Partial (&partials)[COUNT][QUERIES], Take take) {
    for (int at = threadIdx.x; at < QUERIES * VALUE_HEAD / 4; at += THREADS) {
      const int query = at / (VALUE_HEAD / 4), piece = at % (VALUE_HEAD / 4);
      Four values = {}, scale = {-INFINITE, 0, 0, 0};
      LANES(COUNT) scale.items[0] = fmaxf(scale.items[0], partials[lane][query][VALUE_HEAD / 4].items[0]);
      UNROLL for (int other = 0; other < COUNT; ++other) {
        const Four theirs = partials[other][query][VALUE_HEAD / 4], terms = partials[other][query][piece];
        const float fade = fast_exp(theirs.items[0] - finite_or_zero(scale.items[0]));
        scale.items[1] += fade * theirs.items[1];
        LANES(4) values.items[lane] += fade * terms.items[lane];
      }
      take(query, piece, values, scale);
    }
  }

  static DEVICE float finite_or_zero(float highest) { return highest == -INFINITE ? 0 : highest; }
};
