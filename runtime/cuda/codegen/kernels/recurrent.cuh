// All the steps of a recurrent layer in one kernel. Generated code says what a cell does with its sums.
//
// A block multiplies ROWS hidden states with the weights of UNITS units, in every gate. Those are TILES times 16 lines,
// and PARTS warps share the inner axis of each tile. A thread has TURNS chunks of two lines: HELD of them in registers,
// and the rest in shared memory. States pass between blocks through global memory.
#pragma once
#include "common.cuh"

template <class T, int GATES, int TILES, int PARTS, int ROWS, int TURNS, int HELD>
struct Recurrent {
  static constexpr int THREADS = 32 * TILES * PARTS, LINES = 16 * TILES, UNITS = LINES / GATES;
  static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = 4 * PARTS * TURNS;
  // These two keep neighbouring rows in different banks.
  static constexpr int STATE_PITCH = 16 * CHUNKS | 64, SUM_PITCH = LINES + 4;
  static constexpr int SUMS_AT = ROWS * STATE_PITCH, WEIGHTS_AT = SUMS_AT + 4 * PARTS * ROWS * SUM_PITCH;
  using Chunk = Vector<u32, 4>;

  u8* shared;
  Chunk held[HELD][2];

  static DEVICE int own_part() { return threadIdx.x / 32 % PARTS; }
  static DEVICE int own_line(int half) { return threadIdx.x / 32 / PARTS * 16 + threadIdx.x % 32 / 4 + 8 * half; }
  static DEVICE int own_chunk(int turn) { return (turn * PARTS + own_part()) * 4 + threadIdx.x % 4; }
  DEVICE Chunk* stored(int turn, int half) const {
    return reinterpret_cast<Chunk*>(shared + WEIGHTS_AT) + (2 * (turn - HELD) + half) * THREADS + threadIdx.x;
  }
  DEVICE float& partial(int part, int row, int line) const {
    return reinterpret_cast<float*>(shared + SUMS_AT)[(part * ROWS + row) * SUM_PITCH + line];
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

  // Gives a thread the sums of its cell: unit threadIdx.x % UNITS of row threadIdx.x / UNITS.
  DEVICE void multiply(float (&sums)[GATES], const T* states, idx rows, int chunks) {
    for (int at = threadIdx.x; at < ROWS * CHUNKS; at += THREADS) {
      const int row = at / CHUNKS, chunk = at % CHUNKS;
      const bool inside = row < rows && chunk < chunks;
      copy_async(shared_address(shared) + row * STATE_PITCH + 16 * chunk,
                 states + (inside ? (row * chunks + chunk) * CHUNK : 0), inside);
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
    if constexpr (sizeof(T) == 2) multiply_on_tensor_cores();
    else multiply_floats();
    __syncthreads();
    const int row = op::minimum<int>(threadIdx.x / UNITS, ROWS - 1);
    LANES(GATES) {
      sums[lane] = 0;
      UNROLL for (int part = 0; part < PARTS; ++part) sums[lane] += partial(part, row, lane * UNITS + threadIdx.x % UNITS);
    }
  }

  DEVICE Chunk weights_of(int turn, int half) const { return turn < HELD ? held[turn % HELD][half] : *stored(turn, half); }
  DEVICE Chunk state_of(int row, int turn) const {
    return *reinterpret_cast<const Chunk*>(shared + row * STATE_PITCH + 16 * own_chunk(turn));
  }

  // The order of the inner axis is free, so a thread's neighbouring elements stand in for those that it would have.
  DEVICE void multiply_on_tensor_cores() const {
    float sums[ROWS / 8][4] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Chunk upper = weights_of(turn, 0), lower = weights_of(turn, 1);
      UNROLL for (int group = 0; group < ROWS / 8; ++group) {
        const Chunk state = state_of(8 * group + threadIdx.x % 32 / 4, turn);
        UNROLL for (int at = 0; at < 4; at += 2) {
          const u32 a[4] = {upper.items[at], lower.items[at], upper.items[at + 1], lower.items[at + 1]};
          warp_mma((T*)0, (T*)0, sums[group], a, state.items[at], state.items[at + 1]);
        }
      }
    }
    UNROLL for (int group = 0; group < ROWS / 8; ++group) LANES(4)
      partial(own_part(), 8 * group + threadIdx.x % 4 * 2 + lane % 2, own_line(lane / 2)) = sums[group][lane];
  }

  DEVICE void multiply_floats() const {
    float sums[ROWS][2] = {};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Chunk weights[2] = {weights_of(turn, 0), weights_of(turn, 1)};
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const Chunk state = state_of(row, turn);
        UNROLL for (int half = 0; half < 2; ++half) LANES(4)
          sums[row][half] += bit_cast<float>(weights[half].items[lane]) * bit_cast<float>(state.items[lane]);
      }
    }
    UNROLL for (int row = 0; row < ROWS; ++row) UNROLL for (int half = 0; half < 2; ++half) {
      const float total = across_team<4, 1, THREADS>(sums[row][half], op::add_of());
      if (threadIdx.x % 4 == 0) partial(own_part(), row, own_line(half)) = total;
    }
  }
};

// The blocks that share the steps. The first to start waits a little for the others, and then counts those that have
// started. Only they get tasks, so this cannot hang however few blocks are resident. The counters start and end at zero.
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
