// CUDA on the host, for testing generated kernels without a GPU. Each thread of a block is a fiber.
#pragma once

#define KERNEL static void
#define DEVICE inline
#define DYNAMIC_SHARED(name) unsigned char* name = emulator::shared
#define INFINITE __builtin_inff()
#define __shared__ static
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

inline float from_f16(u16 bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}
template <class T>
inline u32 push_bytes(T, float low, float high, u32 word) {
  const float least = T(-1) < 0 ? -128 : 0;
  const auto byte = [&](float x) { return x != x ? 0 : u32(i32(fminf(fmaxf(rintf(x), least), least + 255))) & 255; };
  return word << 16 | byte(high) << 8 | byte(low);
}
inline u32 to_f16_pair(float low, float high) {
  const _Float16 pair[2] = {_Float16(low), _Float16(high)};
  u32 bits;
  memcpy(&bits, pair, 4);
  return bits;
}
inline u32 fma_f16_pair(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return from_f16(a >> shift) * from_f16(b >> shift) + from_f16(c >> shift); };
  return to_f16_pair(half(0), half(16));
}
inline u32 mask_and_flip(u32 word, u32 mask, u32 flips) { return (word & mask) ^ flips; }
inline u32 to_bf16(float value) {
  u32 bits;
  memcpy(&bits, &value, 4);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u32 to_tf32(u32 bits) { return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0x1000) & ~0x1fffu; }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_sqrt(float x) { return sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline void prefetch_line(const void* source) {}
inline void release_next_kernel() {}
inline void await_previous_kernel() {}
inline void prefetch_to_l2(const void* source, u32 bytes) {
  if (size_t(source) % 16 || bytes % 16) abort();
}
inline void __syncthreads() { emulator::wait(emulator::blocks[blockIdx.y], emulator::threads); }
inline void __syncwarp() { emulator::wait(emulator::warps[emulator::fiber / 32], 32); }
inline bool __syncthreads_or(bool vote) {
  static bool any[emulator::MOST_BLOCKS];
  any[blockIdx.y] |= vote;
  __syncthreads();
  const bool result = any[blockIdx.y];
  __syncthreads();
  any[blockIdx.y] = false;
  __syncthreads();
  return result;
}

template <class T>
T __shfl_xor_sync(u32, T value, int distance) {
  return emulator::exchange(value)[threadIdx.x % 32 ^ distance];
}
template <class T>
T __shfl_sync(u32, T value, int source) {
  return emulator::exchange(value)[source % 32];
}

inline u64 count_up(u64* counter) { return (*counter)++; }
inline u64 count_up_in_order(u64* counter) { return (*counter)++; }
inline void release_count(u64* counter) { ++*counter; }
inline u64 acquire_count(const u64* counter) { return *counter; }
inline u32 __ballot_sync(u32, bool vote) {
  const bool* votes = emulator::exchange(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}
inline bool __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote); }
inline float fmaf(float a, float b, float c) { return double(a) * b + c; }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }

// Fibers switch only at barriers, so plain arithmetic is atomic.
template <class T>
T atomicCAS(T* cell, T expected, T value) {
  const T old = *cell;
  if (old == expected) *cell = value;
  return old;
}
template <class T>
T atomicAdd(T* cell, T value) {
  const T old = *cell;
  *cell = old + value;
  return old;
}
inline i32 atomicMax(i32* cell, i32 value) { return atomicCAS(cell, *cell, value > *cell ? value : *cell); }

inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - emulator::shared; }
inline void copy_async(u32 target, const void* source, bool inside) {
  if (target + 16 > emulator::shared_bytes || (inside && size_t(source) % 16)) abort();
  inside ? memcpy(emulator::shared + target, source, 16) : memset(emulator::shared + target, 0, 16);
}
inline void copy_async_cached(u32 target, const void* source, bool inside) { copy_async(target, source, inside); }
inline void commit_copies() {}
template <int>
void await_copies() {}

template <bool TRANSPOSED = false>
void load_matrices(u32 (&m)[4], u32 row) {
  const u32* rows = emulator::exchange(row);
  const int lane = threadIdx.x % 32;
  const auto cell = [&](int matrix, int r, int c) -> u32 {
    return reinterpret_cast<u16*>(emulator::shared + rows[8 * matrix + (TRANSPOSED ? c : r)])[TRANSPOSED ? r : c];
  };
  for (int i = 0; i < 4; ++i) m[i] = cell(i, lane / 4, lane % 4 * 2) | cell(i, lane / 4, lane % 4 * 2 + 1) << 16;
}

template <class A, class B, class C>
void warp_mma(A*, B*, C* c, const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments { u32 a[4], b[2]; };
  const Fragments* all = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int cell = 0; cell < 4; ++cell)
    for (int half = 0; half < 2; ++half)
      for (int quad = 0; quad < 4; ++quad) {
        auto* left = reinterpret_cast<const A*>(&all[lane / 4 * 4 + quad].a[cell / 2 + 2 * half]);
        auto* right = reinterpret_cast<const B*>(&all[(lane % 4 * 2 + cell % 2) * 4 + quad].b[half]);
        for (unsigned k = 0; k < 4 / sizeof(A); ++k) c[cell] += C(left[k]) * C(right[k]);
      }
}

// Hopper's instructions, after the PTX manual. They finish at once, so a missing wait or fence goes unnoticed.
inline void show_to_tensor_cores() {}
inline void begin_warpgroup_mma() {}
inline void commit_warpgroup_mma() {}
template <int>
void await_warpgroup_mma() {}
template <class T>
void pin(T&) {}
template <int ROW_BYTES = 128, int GROUP_BYTES = 8 * ROW_BYTES>
u64 tile_descriptor(u32 address) { return address >> 4 | u64(GROUP_BYTES) << 32 | u64(ROW_BYTES) << 56; }

// The hardware swizzles by the address: the chunk within a row is XORed with the low bits of the address over 128.
inline u32 swizzle(u32 address, u32 row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }
template <class T>
const T& tile_element(u64 descriptor, int row, int column) {
  const u32 row_bytes = descriptor >> 56, group_bytes = descriptor >> 32 & 0xffffff;
  const u32 address = u32(descriptor << 4) + row / 8 * group_bytes + row % 8 * row_bytes + column * sizeof(T);
  if (address >= emulator::shared_bytes) abort();
  return *reinterpret_cast<const T*>(emulator::shared + swizzle(address, row_bytes));
}
inline int result_row(int at) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + at / 2 % 2 * 8; }
inline int result_column(int at) { return at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2; }

template <class A, class B, class C>
void warpgroup_mma(A*, B*, C* d, int columns, u64 a, u64 b, bool accumulate) {
  for (int at = 0; at < columns / 2; ++at) {
    if (!accumulate) d[at] = 0;
    for (unsigned k = 0; k < 32 / sizeof(A); ++k)
      d[at] += C(tile_element<A>(a, result_row(at), k)) * C(tile_element<B>(b, result_column(at), k));
  }
}
using s8 = i8;
template <int COLUMNS, class A, class B>
struct WarpgroupMultiply {
  template <class C>
  void operator()(C* d, u64 a, u64 b) const { warpgroup_mma((A*)0, (B*)0, d, COLUMNS, a, b, true); }
};
template <class T, int SUMS>
void warpgroup_mma(T*, float (&d)[SUMS], u64 a, u64 b, bool accumulate) {
  warpgroup_mma((T*)0, (T*)0, d, 2 * SUMS, a, b, accumulate);
}

template <class T>
void warpgroup_mma_by_columns(T*, float* d, int columns, const u32* a, u64 b) {
  struct Fragment { u32 words[4]; };
  const Fragment* all = emulator::exchange(Fragment{{a[0], a[1], a[2], a[3]}});
  for (int at = 0; at < columns / 2; ++at)
    for (int k = 0; k < 16; ++k) {
      const u32& word = all[threadIdx.x % 32 / 4 * 4 + k % 8 / 2].words[at / 2 % 2 + k / 8 * 2];
      d[at] += float(reinterpret_cast<const T*>(&word)[k % 2]) * float(tile_element<T>(b, k, result_column(at)));
    }
}
template <int COLUMNS, class T>
void warpgroup_mma_by_columns(T* type, float* d, const u32* a, u64 b) { warpgroup_mma_by_columns(type, d, COLUMNS, a, b); }

template <class T>
void warpgroup_mma_from_registers(T*, float* d, int columns, const u32* a, u64 b) {
  struct Fragment { u32 words[4]; };
  constexpr int EACH = 4 / sizeof(T);
  const Fragment* all = emulator::exchange(Fragment{{a[0], a[1], a[2], a[3]}});
  for (int at = 0; at < columns / 2; ++at)
    for (int k = 0; k < 8 * EACH; ++k) {
      const u32& word = all[threadIdx.x % 32 / 4 * 4 + k / EACH % 4].words[at / 2 % 2 + k / EACH / 4 * 2];
      d[at] += float(reinterpret_cast<const T*>(&word)[k % EACH]) * float(tile_element<T>(b, result_column(at), k));
    }
}
template <int COLUMNS>
struct WarpgroupSplitMultiply {
  template <class T>
  void add(T* type, float* d, const u32* a, u64 b) const { warpgroup_mma_from_registers(type, d, COLUMNS, a, b); }
  void start(float* d, const u32* a, u64 b) const { memset(d, 0, 2 * COLUMNS), add((bf16*)0, d, a, b); }
};

inline void sync_cluster() { emulator::wait(emulator::cluster, emulator::threads * gridDim.y); }
inline void load_from_block(u32 (&words)[4], u32 address, u32 rank) {
  if (address + 16 > emulator::shared_bytes || rank >= gridDim.y) abort();
  memcpy(words, emulator::shared_of(rank) + address, 16);
}
inline void store_to_block(const u32 (&words)[4], u32 address, u32 rank) {
  if (address + 16 > emulator::shared_bytes || rank >= gridDim.y) abort();
  memcpy(emulator::shared_of(rank) + address, words, 16);
}

template <int>
void give_registers() {}
template <int>
void take_registers() {}

struct SharedBarrier { u8 arrivals, missing, lap; i32 bytes; };
inline SharedBarrier& barrier_at(u32 address, u32 rank) {
  if (address + 8 > emulator::shared_bytes || rank >= gridDim.y) abort();
  return *reinterpret_cast<SharedBarrier*>(emulator::shared_of(rank) + address);
}
inline void signal(u32 address, u32 rank, int arrivals, int bytes) {
  SharedBarrier& barrier = barrier_at(address, rank);
  if (arrivals > barrier.missing) abort();
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (!barrier.missing && !barrier.bytes) barrier.missing = barrier.arrivals, barrier.lap ^= 1;
}
inline void init_barrier(u32 barrier, u8 arrivals) { barrier_at(barrier, blockIdx.y) = {arrivals, arrivals, 0, 0}; }
inline void retire_barrier(u32 barrier) {
  if (barrier_at(barrier, blockIdx.y).bytes) abort();
  barrier_at(barrier, blockIdx.y) = {};
}
inline void publish_barriers() {}
inline void arrive_in_block(u32 barrier, u32 rank) { signal(barrier, rank, 1, 0); }
inline void arrive(u32 barrier) { arrive_in_block(barrier, blockIdx.y); }
inline void arrive_after_copies(u32 barrier) { arrive(barrier); }
inline void expect_bytes(u32 barrier, u32 bytes) { signal(barrier, blockIdx.y, 1, bytes); }
inline void send_to_block(float first, float second, u32 address, u32 barrier, u32 rank) {
  if (address % 8 || address + 8 > emulator::shared_bytes) abort();
  const float pair[2] = {first, second};
  memcpy(emulator::shared_of(rank) + address, pair, 8), signal(barrier, rank, 0, -8);
}
inline void send_to_block(const u32 (&words)[4], u32 address, u32 barrier, u32 rank) {
  if (address % 16) abort();
  store_to_block(words, address, rank), signal(barrier, rank, 0, -16);
}
inline void await_barrier(u32 barrier, u32 parity) {
  while (barrier_at(barrier, blockIdx.y).lap == parity) emulator::pause();
}

// As the emulator's `tensor_map` lays it out.
struct TensorMap {
  const u8* start;
  i64 sizes[5], strides[5], box[5];
};
inline void prefetch_map(const TensorMap&) {}
template <int BLOCKS>
void copy_box(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z = 0, int u = 0, int v = 0) {
  const int corner[5] = {x, y, z, u, v}, bytes = map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  if (target % (8 * map.box[0]) || x % 16 || target + bytes > emulator::shared_bytes) abort();
  for (u32 rank = 0; rank < BLOCKS; ++rank) {
    for (int at = 0; at < bytes; at += 16) {
      const u8* source = map.start;
      bool inside = true;
      for (int axis = 0, rest = at; axis < 5; rest /= map.box[axis++]) {
        const i64 index = corner[axis] + rest % map.box[axis];
        inside &= 0 <= index && index < map.sizes[axis];
        source += index * map.strides[axis];
      }
      u8* place = emulator::shared_of(BLOCKS > 1 ? rank : blockIdx.y) + swizzle(target + at, map.box[0]);
      inside ? memcpy(place, source, 16) : memset(place, 0, 16);
    }
    signal(barrier, BLOCKS > 1 ? rank : blockIdx.y, 0, -bytes);
  }
}
