// Attention on Hopper, for sizes that are known. A block stays on its multiprocessor and takes work after work.
//
// A work is one head's keys for the queries of a TEAM of warpgroups, which have 64 each. TEAMS of those run side by side.
// Each has a warp of the first warpgroup as its producer, which looks at the mask and has the copy engine fill two
// tiles of queries and rings of STAGES tiles of keys and of values. A consumer weighs one turn's keys while the tensor
// cores add up the values of the turn before.
#pragma once
#include "softmax.cuh"

#ifdef HAS_WARPGROUPS
// If COMPUTED, the consumers fill the tiles of queries themselves.
template <class T, int HEAD, int VALUE_HEAD, int TEAM, int TEAMS, int KEYS, int STAGES, bool CAUSAL, bool SCALED,
          bool PADDED, bool COMPUTED>
struct AttentionPipeline {
  static constexpr int QUERIES = 64 * TEAM, CONSUMERS = TEAM * TEAMS;
  static constexpr int CONSUMER_REGISTERS = CONSUMERS == 4 ? 112 : CONSUMERS == 3 ? 160 : 232;
  using Q = Panels<QUERIES, HEAD>;
  using K = Panels<KEYS, HEAD>;
  using V = Panels<KEYS, VALUE_HEAD>;
  // The queries, keys and values have these slots. Each has a barrier for being filled, and one for being emptied.
  static constexpr int Q_SLOT = 0, K_SLOT = 2, V_SLOT = K_SLOT + STAGES, SLOTS = V_SLOT + STAGES;
  static constexpr int TILE_BYTES = 2 * Q::BYTES + STAGES * (K::BYTES + V::BYTES);
  static constexpr int NOTE_BYTES = 16 * SLOTS + 2 * sizeof(Padding);

  Softmax<T, VALUE_HEAD, KEYS, CAUSAL, SCALED, PADDED> softmax;
  u8* shared;
  int team, member;
  int stage = 0, lap = 0;
  u32 round = 0;

  DEVICE u32 q_tile() const { return team * TILE_BYTES + round % 2 * Q::BYTES; }
  DEVICE u32 k_tile(int at) const { return shared_address(shared) + team * TILE_BYTES + 2 * Q::BYTES + at * K::BYTES; }
  DEVICE u32 v_tile(int at) const { return k_tile(STAGES) + at * V::BYTES; }
  DEVICE u32 notes() const { return TEAMS * TILE_BYTES + team * NOTE_BYTES; }
  DEVICE u32 filled(int slot) const { return shared_address(shared) + notes() + 8 * slot; }
  DEVICE u32 emptied(int slot) const { return filled(SLOTS + slot); }
  DEVICE Padding& padding() const { return reinterpret_cast<Padding*>(shared + notes() + 16 * SLOTS)[round % 2]; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }

  // `on_producer(work)` calls `produce`, and `on_consumer(work)` calls `consume`.
  template <class OnProducer, class OnConsumer>
  DEVICE void run(idx works, OnProducer on_producer, OnConsumer on_consumer) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that a warp agrees on it
    team = warp < 4 ? warp : (warp / 4 - 1) / TEAM;
    member = (warp / 4 - 1) % TEAM;
    if (warp < TEAMS && threadIdx.x % 32 == 0) {
      LANES(SLOTS) {
        const int for_queries = (COMPUTED ? 4 * TEAM : 1) + PADDED;
        init_barrier(filled(lane), lane < K_SLOT ? for_queries : 1), init_barrier(emptied(lane), 4 * TEAM);
      }
      publish_barriers();
    }
    release_next_kernel();
    __syncthreads();
    await_previous_kernel();
    if (warp < 4) {
      give_registers<32>();
      if (warp < TEAMS) for_each(works, on_producer);
    } else {
      take_registers<CONSUMER_REGISTERS>();
      for_each(works, on_consumer);
    }
  }

  // Causal works come longest first, and are dealt out there and back so that all teams finish together.
  template <class Apply>
  DEVICE void for_each(idx works, Apply apply) {
    const idx hands = TEAMS * gridDim.x, own = team * gridDim.x + blockIdx.x;
    _Pragma("unroll 1") for (;; ++round) {
      const idx work = idx(round) * hands + (CAUSAL && round % 2 ? hands - 1 - own : own);
      if (work >= works) return;
      apply(work);
    }
  }

  // For the queries before `bottom`. There is always one, even if its keys are all masked.
  static DEVICE int turns_for(idx bottom, Extent extent, idx unpadded) {
    const idx seen = CAUSAL ? op::minimum<idx>(unpadded, bottom + extent.past) : unpadded;
    return (op::maximum<idx>(seen, 1) + KEYS - 1) / KEYS;
  }

  // The copies take the address, the barrier, the first row and the first byte of a row.
  template <class Score, class CopyQ, class CopyK, class CopyV>
  DEVICE void produce(idx top, Extent extent, Score score, CopyQ copy_q, CopyK copy_k, CopyV copy_v) {
    const auto fetch = [&](idx key) {
      if (claim(K_SLOT + stage, lap)) copy<K>(k_tile(stage), K_SLOT + stage, key, copy_k);
      if (claim(V_SLOT + stage, lap)) copy<V>(v_tile(stage), V_SLOT + stage, key, copy_v);
      advance();
    };
    const int slot = Q_SLOT + round % 2;
    const bool is_leader = (PADDED || !COMPUTED) && claim(slot, round / 2 % 2);
    if constexpr (!COMPUTED)
      if (is_leader) copy<Q>(shared_address(shared) + q_tile(), slot, top, copy_q);
    fetch(0);
    idx unpadded = extent.keys;
    if constexpr (PADDED) {
      const Padding found = softmax.padding_of(CAUSAL ? op::minimum(extent.keys, top + QUERIES + extent.past) : unpadded, score);
      if (is_leader) padding() = found, arrive(filled(slot));
      unpadded = found.unpadded;
    }
    const int turns = turns_for(top + QUERIES, extent, unpadded);
    _Pragma("unroll 1") for (int turn = 1; turn < turns; ++turn) fetch(turn * KEYS);
  }

  // Waits until a slot is empty, and returns whether this thread is to fill it. No other may still be looking by then.
  DEVICE bool claim(int slot, int parity) const {
    await_barrier(emptied(slot), parity ^ 1);
    __syncwarp();
    return threadIdx.x % 32 == 0;
  }

  template <class Tile, class Copy>
  DEVICE void copy(u32 target, int slot, idx row, Copy copy_panel) {
    expect_bytes(filled(slot), Tile::BYTES);
    LANES(Tile::COUNT) copy_panel(target + lane * Tile::PANEL, filled(slot), row, 128 * lane);
  }

  // `queries` is for `Panels::fill`.
  template <class Queries, class Score, class Write>
  DEVICE void consume(idx top, Extent extent, Queries queries, Score score, Write write) {
    const int slot = Q_SLOT + round % 2;
    if constexpr (COMPUTED) {  // all of the team have left this tile, or they would not have filled the other
      Q::template fill<128 * TEAM, T>(shared + q_tile(), top, extent.queries, queries);
      show_to_tensor_cores();
      signal(filled(slot));
    }
    await_barrier(filled(slot), round / 2 % 2);
    Padding known = {0, extent.keys};
    if constexpr (PADDED) known = {__shfl_sync(~0u, padding().plain, 0), __shfl_sync(~0u, padding().unpadded, 0)};
    const idx own_top = top + 64 * member, first_query = own_top + threadIdx.x % 128 / 32 * 16;
    const int turns = own_top < extent.queries ? turns_for(own_top + 64, extent, known.unpadded) : 1;
    const int spare = turns_for(top + QUERIES, extent, known.unpadded) - turns;
    const u32 q_rows = shared_address(shared) + q_tile() + member * 64 * 128;

    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    await_barrier(filled(K_SLOT + stage), lap);
    softmax.template multiply_keys<Q, K>(scores, q_rows, k_tile(stage));
    await_warpgroup_mma<0>();
    LANES(KEYS / 2) pin(scores[lane]);
    signal(emptied(K_SLOT + stage));
    softmax.start();
    softmax.weigh(scores, extent, known.plain, first_query, 0, score);
    softmax.pack(weights, scores);
    await_barrier(filled(V_SLOT + stage), lap);
    _Pragma("unroll 1") for (int turn = 1; turn < turns; ++turn) {
      const int before = stage;
      advance();
      await_barrier(filled(K_SLOT + stage), lap);
      softmax.template multiply_keys<Q, K>(scores, q_rows, k_tile(stage));
      softmax.add_values(weights, v_tile(before));
      await_warpgroup_mma<1>();
      LANES(KEYS / 2) pin(scores[lane]);
      signal(emptied(K_SLOT + stage));
      const bool is_raised = softmax.weigh(scores, extent, known.plain, first_query, turn * KEYS, score);
      LANES(KEYS / 2) pin(scores[lane]);
      // Its branch also keeps the assembler from moving the exponentials behind the wait for the tensor cores.
      await_barrier(filled(V_SLOT + stage), lap);
      end_values(weights, before);
      if (is_raised) softmax.rescale();
      softmax.pack(weights, scores);
    }
    signal(emptied(slot));
    softmax.add_values(weights, v_tile(stage));
    end_values(weights, stage);
    advance();
    softmax.finish(first_query, write);
    // Others of the team see more keys.
    _Pragma("unroll 1") for (int turn = 0; turn < spare; ++turn, advance()) LANES(2) {
      await_barrier(filled(K_SLOT + lane * STAGES + stage), lap);
      signal(emptied(K_SLOT + lane * STAGES + stage));
    }
  }

  DEVICE void end_values(u32 (&weights)[KEYS / 4], int at) {
    await_warpgroup_mma<0>();
    LANES(KEYS / 4) pin(weights[lane]);
    LANES(8 * V::STEPS) pin(softmax.sums[lane]);
    signal(emptied(V_SLOT + at));
  }

  static DEVICE void signal(u32 barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(barrier);
  }
};
#endif
