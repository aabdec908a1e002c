// Ranks rows: blocks sort runs of them in shared memory, and the runs are merged. Only the best `keep` are kept.
#pragma once
#include "common.cuh"

// The blocks that share a routine's work. One launch may hold several such grids, each with arguments of its own.
struct Grid {
  idx size, block;
  DEVICE Grid(idx size) : size(size), block(blockIdx.x % size) {}
};

// Keys are unsigned, and order as their numbers do. NaN is the largest, and the two zeros are equal.
DEVICE u32 sort_key(u32 x) { return x; }
DEVICE u64 sort_key(u64 x) { return x; }
DEVICE u32 sort_key(i32 x) { return u32(x) ^ 1u << 31; }
DEVICE u64 sort_key(i64 x) { return u64(x) ^ 1ull << 63; }
DEVICE u32 sort_key(float x) {
  const u32 bits = x == 0 ? 0 : bit_cast<u32>(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE u64 sort_key(double x) {
  const u64 bits = x == 0 ? 0 : bit_cast<u64>(x);
  return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

// No two entries of a row are equal, so the result does not depend on the order in which threads arrive.
template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  u32 index;
  Key key;
  DEVICE bool precedes(const Entry& other) const { return key < other.key || (key == other.key && index < other.index); }
};

DEVICE int ceil_log2(int count) {
  int bits = 0;
  while (1 << bits < count) ++bits;
  return bits;
}

template <class Key>
DEVICE void put_in_order(Entry<Key>* entries, int low, int high) {
  const Entry<Key> first = entries[low], second = entries[high];
  if (second.precedes(first)) entries[low] = second, entries[high] = first;
}

// A bitonic sort of 2^size entries that leaves the best 2^best in order. Past that length, it merges only the better
// half of each pair of runs.
template <int THREADS, class Key>
DEVICE void bitonic_sort(Entry<Key>* entries, int size, int best) {
  for (int span = 1; span <= size; ++span) {
    const int live = op::minimum(span - 1, best), kept = op::minimum(span, best);
    for (int pair = threadIdx.x; pair < 1 << (size - span + live); pair += THREADS) {
      const int base = pair >> live << span, at = pair & ((1 << live) - 1);
      put_in_order(entries, base + at, base + (1 << (span - 1)) + (1 << live) - 1 - at);
    }
    __syncthreads();
    for (int stride = live - 1; stride >= 0; --stride) {
      for (int pair = threadIdx.x; pair < 1 << (size - span + kept - 1); pair += THREADS) {
        const int base = pair >> (kept - 1) << span, at = pair & ((1 << (kept - 1)) - 1);
        const int low = base + (at >> stride << (stride + 1)) + (at & ((1 << stride) - 1));
        put_in_order(entries, low, low + (1 << stride));
      }
      __syncthreads();
    }
  }
}

// Each row is cut into `runs` of RUN elements. `out` is [rows, runs, keep], and `lengths` says how full each run is.
template <class Key, int RUN, int THREADS, class ReadKey, class Passes>
DEVICE void sort_runs(Grid grid, idx rows, idx runs, idx length, idx keep, Entry<Key>* out, i32* lengths,
                      ReadKey key, Passes passes) {
  __shared__ Entry<Key> entries[RUN];
  __shared__ i32 found;
  for (idx task = grid.block; task < rows * runs; task += grid.size) {
    const idx row = task / runs, first = task % runs * RUN, end = op::minimum<idx>(first + RUN, length);
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for (idx at = first + threadIdx.x; at < end; at += THREADS)
      if (passes(row, at)) entries[atomicAdd(&found, 1)] = {u32(at), key(row, at)};
    __syncthreads();
    const int count = found, size = ceil_log2(count), wanted = op::minimum<idx>(count, keep);
    for (int at = count + threadIdx.x; at < 1 << size; at += THREADS) entries[at] = {~0u, ~Key(0)};
    __syncthreads();
    bitonic_sort<THREADS>(entries, size, ceil_log2(wanted));
    for (int at = threadIdx.x; at < wanted; at += THREADS) out[task * keep + at] = entries[at];
    if (threadIdx.x == 0) lengths[task] = wanted;
  }
}

// Merges WAYS runs into one. An entry's place is the number that precede it, and a thread counts those of one run.
template <class Key, int WAYS, int THREADS>
DEVICE void merge_runs(Grid grid, idx rows, idx runs, idx pitch, idx keep, const Entry<Key>* in, const i32* in_lengths,
                       Entry<Key>* out, i32* lengths) {
  constexpr int PIECE = THREADS / WAYS;
  const idx sources = rows * runs, merged = (runs + WAYS - 1) / WAYS, pieces = (pitch + PIECE - 1) / PIECE;
  for (idx task = grid.block; task < sources * pieces; task += grid.size) {
    const idx source = task % sources, first = task / sources * PIECE, own = in_lengths[source];
    if (first > 0 && first >= own) continue;
    const idx row = source / runs, run = source % runs, target = row * merged + run / WAYS;
    const idx other = run / WAYS * WAYS + threadIdx.x % WAYS, at = first + threadIdx.x / WAYS;
    const i32 length = other < runs ? in_lengths[row * runs + other] : 0;
    if (first == 0 && run % WAYS == 0) {
      const i32 total = across_team<WAYS, 1, THREADS>(length, op::add_of());
      if (threadIdx.x == 0) lengths[target] = op::minimum<idx>(total, keep);
    }
    Entry<Key> entry = {};
    if (at < own) entry = in[source * pitch + at];
    i32 low = other == run ? at : 0, high = at < own && other != run ? length : 0;
    while (low < high) {
      const i32 middle = low + (high - low) / 2;
      if (in[(row * runs + other) * pitch + middle].precedes(entry)) low = middle + 1;
      else high = middle;
    }
    const i32 place = across_team<WAYS, 1, THREADS>(low, op::add_of());
    if (at < own && place < keep && threadIdx.x % WAYS == 0) out[target * keep + place] = entry;
  }
}
