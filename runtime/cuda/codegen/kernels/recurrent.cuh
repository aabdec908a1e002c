// All the steps of a recurrent layer in one kernel. Generated code says what a cell does with its sums.
//
// A block multiplies ROWS hidden states with the weights of UNITS units, in every gate. Those are TILES times 16 lines,
// and PARTS warps share the inner axis of each tile. A thread has TURNS chunks of two lines: HELD of them in registers,
// and the rest in shared memory. A `Cluster` or a `Crew` takes the states from one step to the next.
#pragma once
#include "common.cuh"

// Shared memory has PLACES for the states, which steps use in turn.
template <class T, int GATES, int UNITS_, int TILES, int PARTS, int ROWS, int TURNS, int HELD, int PLACES>
struct Recurrent {
  static constexpr int THREADS = 32 * TILES * PARTS, LINES = 16 * TILES, UNITS = UNITS_;
  static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = 4 * PARTS * TURNS;
  // These two keep neighbouring rows in different banks.
  static constexpr int STATE_PITCH = 16 * CHUNKS | 64, SUM_PITCH = LINES + 4;
  static constexpr int SUMS_AT = PLACES * ROWS * STATE_PITCH, WEIGHTS_AT = SUMS_AT + 4 * PARTS * ROWS * SUM_PITCH;
  using Element = T;
  using Chunk = Vector<u32, 4>;

  u8* shared;
  Chunk held[HELD][2];

  static DEVICE int own_part() { return threadIdx.x / 32 % PARTS; }
  static DEVICE int own_line(int half) { return threadIdx.x / 32 / PARTS * 16 + threadIdx.x % 32 / 4 + 8 * half; }
  static DEVICE int own_chunk(int turn) { return (turn * PARTS + own_part()) * 4 + threadIdx.x % 4; }
  DEVICE Chunk* stored(int turn, int half) const {
    return reinterpret_cast<Chunk*>(shared + WEIGHTS_AT) + (2 * (turn - HELD) + half) * THREADS + threadIdx.x;
  }
  // Callers add constants to this, which then cost no instruction.
  DEVICE float* partial(int part, int row, int line) const {
    return reinterpret_cast<float*>(shared + SUMS_AT) + ((part * ROWS + row) * SUM_PITCH + line);
  }

  // `weights` has `units` rows for each gate, `pitch` apart and `chunks` long.
  DEVICE void fetch(const T* weights, idx first_unit, idx units, idx pitch, int chunks) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const idx gate = own_line(half) / UNITS, unit = first_unit + own_line(half) % UNITS;
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const bool inside = gate < GATES && unit < units && own_chunk(turn) < chunks;
        const T* source = weights + (inside ? (gate * units + unit) * pitch + own_chunk(turn) * CHUNK : 0);
        if (turn < HELD) held[turn % HELD][half] = load_words<16>(source, inside);
        else copy_async(shared_address(stored(turn, half)), source, inside);
      }
    }
  }

  DEVICE u8* states_of(idx tick, int row) const { return shared + (uidx(tick) % PLACES * ROWS + row) * STATE_PITCH; }

  // Fills every place, so that all have zeros for what does not exist. The weights are there too once this returns.
  DEVICE void fetch_states(const T* states, int rows, int chunks) {
    for (int at = threadIdx.x; at < ROWS * CHUNKS; at += THREADS) {
      const int row = at / CHUNKS, chunk = at % CHUNKS;
      const bool inside = row < rows && chunk < chunks;
      LANES(PLACES) copy_async(shared_address(states_of(lane, row)) + 16 * chunk,
                               states + (inside ? (row * chunks + chunk) * CHUNK : 0), inside);
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }

  DEVICE void multiply(idx tick, int rows) const {
    if constexpr (sizeof(T) == 2) multiply_on_tensor_cores(tick, rows);
    else multiply_floats(tick);
    __syncthreads();
  }

  // A thread's cell is unit threadIdx.x % UNITS of row threadIdx.x / UNITS.
  static DEVICE bool warp_has_cells(int rows) { return int(threadIdx.x / 32 * 32) < rows * UNITS; }
  DEVICE void add_parts(float (&sums)[GATES]) const {
    const float* first = partial(0, op::minimum<int>(threadIdx.x / UNITS, ROWS - 1), threadIdx.x % UNITS);
    LANES(GATES) {
      sums[lane] = first[lane * UNITS];
      UNROLL for (int part = 1; part < PARTS; ++part) sums[lane] += first[part * ROWS * SUM_PITCH + lane * UNITS];
    }
  }

  DEVICE Chunk weights_of(int turn, int half) const { return turn < HELD ? held[turn % HELD][half] : *stored(turn, half); }

  // The order of the inner axis is free, so a thread's neighbouring elements stand in for those that it would have.
  // Few rows keep two sets of sums, so that a product need not wait for the one before.
  DEVICE void multiply_on_tensor_cores(idx tick, int rows) const {
    constexpr int GROUPS = (ROWS + 7) / 8, SETS = GROUPS == 1 ? 2 : 1;
    const int own_row = threadIdx.x % 32 / 4, first_row = threadIdx.x % 4 * 2;
    const u8* states = states_of(tick, own_row) + 16 * own_chunk(0);
    float sums[SETS][GROUPS][4] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Chunk upper = weights_of(turn, 0), lower = weights_of(turn, 1);
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        const Chunk state = load_words<16>(states + (8 * group * STATE_PITCH + 64 * PARTS * turn), own_row < rows - 8 * group);
        UNROLL for (int at = 0; at < 4; at += 2) {
          const u32 a[4] = {upper.items[at], lower.items[at], upper.items[at + 1], lower.items[at + 1]};
          warp_mma((T*)0, (T*)0, sums[at / 2 % SETS][group], a, state.items[at], state.items[at + 1]);
        }
      }
    }
    float* first = partial(own_part(), first_row, own_line(0));
    if (first_row < ROWS) UNROLL for (int group = 0; group < GROUPS; ++group) LANES(4) {
      if constexpr (SETS == 2) sums[0][group][lane] += sums[1][group][lane];
      first[(8 * group + lane % 2) * SUM_PITCH + lane / 2 * 8] = sums[0][group][lane];
    }
  }

  DEVICE void multiply_floats(idx tick) const {
    float sums[ROWS][2] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Chunk weights[2] = {weights_of(turn, 0), weights_of(turn, 1)};
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const Chunk state = load_words<16>(states_of(tick, row) + 16 * own_chunk(turn), true);
        UNROLL for (int half = 0; half < 2; ++half) LANES(4)
          sums[row][half] += bit_cast<float>(weights[half].items[lane]) * bit_cast<float>(state.items[lane]);
      }
    }
    UNROLL for (int row = 0; row < ROWS; ++row) UNROLL for (int half = 0; half < 2; ++half) {
      const float total = across_team<4, 1, THREADS>(sums[row][half], op::add_of());
      if (threadIdx.x % 4 == 0) *partial(own_part(), row, own_line(half)) = total;
    }
  }
};

// BLOCKS that take some rows through all steps, and write the states straight into one another's shared memory.
// No block can send to a place that is still being read, as it first needs all the states that come of that reading.
template <class R, int BLOCKS>
struct Cluster {
  using T = typename R::Element;
  const R& block;
  int rows, chunks;
  u32 barriers;  // one for each place

  DEVICE u32 barrier(idx tick) const { return barriers + uidx(tick) % 2 * 8; }

  DEVICE void start() const {
    if constexpr (BLOCKS > 1) open();
  }
  DEVICE void await(idx tick) const {
    if constexpr (BLOCKS > 1) receive(tick);
    else __syncthreads();
  }
  // Whole warps call this, each thread with its cell's state for this tick.
  DEVICE void pass_on(float state, idx tick) const {
    const int row = threadIdx.x / R::UNITS, unit = blockIdx.y * R::UNITS + threadIdx.x % R::UNITS;
    T* const target = reinterpret_cast<T*>(block.states_of(tick, row)) + unit;
    const bool inside = row < rows && unit / R::CHUNK < chunks;
    if constexpr (BLOCKS > 1) send(state, shared_address(target) & ~15, inside, tick);
    else if (inside) *target = state;
  }
  DEVICE void leave(idx ticks) const {
    if constexpr (BLOCKS > 1) close(ticks);
  }

#ifdef HAS_WARPGROUPS
  DEVICE void open() const {
    if (threadIdx.x == 0) {
      LANES(2) init_barrier(barrier(lane), 1);
      publish_barriers();
    }
    sync_cluster();
  }
  DEVICE void await_states(idx tick) const { await_barrier(barrier(tick), (tick - 1) >> 1 & 1); }
  DEVICE void receive(idx tick) const {
    if (threadIdx.x == 0) expect_bytes(barrier(tick + 1), 16 * rows * chunks);
    await_states(tick);
  }
  // Each of a chunk's threads gets all of it, and sends it to other blocks than its neighbours do.
  DEVICE void send(float state, u32 address, bool inside, idx tick) const {
    u32 own = bit_cast<u32>(state), words[4];
    if constexpr (sizeof(T) == 2) own = T::pair(state, __shfl_xor_sync(~0u, state, 1));
    LANES(4) words[lane] = __shfl_sync(~0u, own, threadIdx.x % 32 / R::CHUNK * R::CHUNK + lane * R::CHUNK / 4);
    UNROLL for (int first = 0; first < BLOCKS; first += R::CHUNK)
      if (const int rank = first + threadIdx.x % R::CHUNK; inside && rank < BLOCKS)
        send_to_block(words, address, barrier(tick), rank);
  }
  // A block's memory must last until all that was sent to it has landed.
  DEVICE void close(idx ticks) const {
    await_states(ticks);
    __syncthreads();
    if (threadIdx.x == 0) LANES(2) retire_barrier(barrier(lane));
  }
#else
  DEVICE void open() const;
  DEVICE void receive(idx) const;
  DEVICE void send(float, u32, bool, idx) const;
  DEVICE void close(idx) const;
#endif
};

// Blocks that share the steps, and pass the states through global memory.
// The first to start waits a little for the others, and then counts those that have started. Only they get tasks, so
// this cannot hang however few blocks are resident. The counters start and end at zero.
struct Crew {
  static constexpr int STARTED = 0, FINISHED = 16, LEFT = 32, SIZE = 33, PATIENCE = 100;
  u64* counters;
  idx rank, size;

  // `notice` is in shared memory.
  DEVICE void gather(u32* notice) {
    if (threadIdx.x == 0) {
      u64 count = 0;
      notice[0] = count_up(counters + STARTED);
      if (notice[0] == 0) {
        for (int poll = 0; poll < PATIENCE && count < gridDim.x; ++poll) count = acquire_count(counters + STARTED);
        *static_cast<volatile u64*>(counters + SIZE) = count;
      }
      while (!count) count = acquire_count(counters + SIZE);
      notice[1] = count;
    }
    __syncthreads();
    rank = notice[0], size = notice[1];
  }
  DEVICE void await(u64 finished) const {
    if (threadIdx.x == 0) while (acquire_count(counters + FINISHED) < finished) {}
    __syncthreads();
  }
  template <int THREADS>
  DEVICE void finish() const {
    __syncthreads();
    if (threadIdx.x == THREADS - 1) release_count(counters + FINISHED);
  }
  DEVICE void leave() const {
    __syncthreads();
    if (threadIdx.x == 0 && count_up_in_order(counters + LEFT) == gridDim.x - 1)
      counters[STARTED] = counters[FINISHED] = counters[LEFT] = counters[SIZE] = 0;
  }
};
