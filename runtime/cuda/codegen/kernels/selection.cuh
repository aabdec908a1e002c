// Kernels whose work depends on data. Each loops over that work, and is right with a grid of any size.
#pragma once
#include "sorting.cuh"

#define EACH(at, count) \
  for (idx at = grid.block * THREADS + threadIdx.x; at < (count); at += grid.size * THREADS)

template <int THREADS, class T>
DEVICE T block_sum(T value) { return across_team<THREADS, 1, THREADS>(value, op::add_of()); }

template <int THREADS>
DEVICE idx sum_before(const i32* counts, idx end) {
  idx sum = 0;
  for (idx at = threadIdx.x; at < end; at += THREADS) sum += counts[at];
  return block_sum<THREADS>(sum);
}

// The elements that one block of the grid compacts.
struct Segment {
  idx first, end;
  DEVICE Segment(Grid grid, idx size) {
    const idx length = (size + grid.size - 1) / grid.size;
    first = length * grid.block;
    end = op::minimum<idx>(first + length, size);
  }
};

template <int THREADS, class IsSet>
DEVICE void count_segments(Grid grid, idx size, i32* counts, IsSet is_set) {
  const Segment segment(grid, size);
  i32 count = 0;
  for (idx at = segment.first + threadIdx.x; at < segment.end; at += THREADS) count += is_set(at);
  count = block_sum<THREADS>(count);
  if (threadIdx.x == 0) counts[grid.block] = count;
}

// The positions that are set, in order. A grid of one block needs no `counts`.
template <int THREADS, class IsSet>
DEVICE void list_positions(Grid grid, idx size, const i32* counts, i64* positions, i64* total, IsSet is_set) {
  __shared__ i32 by_warp[THREADS / 32];
  const Segment segment(grid, size);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  idx done = grid.size > 1 ? sum_before<THREADS>(counts, grid.block) : 0;
  for (idx first = segment.first; first < segment.end; first += THREADS) {
    const idx at = first + threadIdx.x;
    const bool set = at < segment.end && is_set(at);
    const u32 votes = __ballot_sync(~0u, set);
    if (lane == 0) by_warp[warp] = __popc(votes);
    __syncthreads();
    idx place = done + __popc(votes & ((1u << lane) - 1));
    UNROLL for (int other = 0; other < THREADS / 32; ++other) {
      if (other < warp) place += by_warp[other];
      done += by_warp[other];
    }
    if (set) positions[place] = at;
    __syncthreads();
  }
  if (grid.block == grid.size - 1 && threadIdx.x == 0) *total = done;
}

struct alignas(16) Box {
  float low[2], high[2], area;
  u32 index;

  // No product is fused with a sum, so that a ratio at the threshold falls on the same side as on the host.
  template <bool CENTERED>
  static DEVICE Box of(float a, float b, float c, float d, u32 index) {
    if (CENTERED) return {{a - c / 2, b - d / 2}, {a + c / 2, b + d / 2}, __fmul_rn(c, d), index};
    return {{op::minimum(a, c), op::minimum(b, d)}, {op::maximum(a, c), op::maximum(b, d)},
            __fmul_rn(fabsf(c - a), fabsf(d - b)), index};
  }
  DEVICE float shared_side(const Box& other, int axis) const {
    return op::maximum(op::minimum(high[axis], other.high[axis]) - op::maximum(low[axis], other.low[axis]), 0.f);
  }
  DEVICE bool overlaps(const Box& other, float threshold) const {
    const float shared = __fmul_rn(shared_side(other, 0), shared_side(other, 1));
    return (shared > 0 || threshold < 0) && shared / (area + other.area - shared) > threshold;
  }
};

// Greedy suppression, by one block for each group of ranked candidates. They advance 32 at a time: all warps compare
// them with the boxes that were kept and with each other, and the first warp settles which of them stay.
// `chosen` is [groups, room], and `scratch` has `room` boxes for each block.
template <bool CENTERED, int THREADS, class Corner>
DEVICE void suppress_groups(Grid grid, idx groups, idx pitch, idx room, i64 limit, float threshold,
                            const Entry<u32>* ranked, const i32* lengths, Box* scratch, i32* chosen, i32* counts,
                            Corner corner) {
  constexpr int WARPS = THREADS / 32;
  __shared__ Box staged[THREADS];
  __shared__ u32 beaten[WARPS], rivals[32];
  __shared__ i32 total;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i32 most = op::maximum<i64>(op::minimum<i64>(limit, room), 0);
  Box* kept = scratch + grid.block * room;
  for (idx group = grid.block; group < groups; group += grid.size) {
    const i32 length = lengths[group];
    i32 count = 0;
    for (i32 first = 0; first < length && count < most; first += 32) {
      const int tile = first % THREADS;
      if (tile == 0) {
        const u32 box = ranked[group * pitch + op::minimum<i32>(first + threadIdx.x, length - 1)].index;
        staged[threadIdx.x] = Box::of<CENTERED>(corner(group, box, 0), corner(group, box, 1), corner(group, box, 2),
                                                corner(group, box, 3), box);
        __syncthreads();
      }
      const Box own = staged[tile + lane];
      bool lost = first + lane >= length;
      _Pragma("unroll 4") for (i32 at = warp; at < count; at += WARPS) {
        const Box winner = kept[at];
        lost |= own.overlaps(winner, threshold);
      }
      const u32 losers = __ballot_sync(~0u, lost);
      if (lane == 0) beaten[warp] = losers;
      for (int better = warp; better < 32; better += WARPS) {
        const u32 worse = __ballot_sync(~0u, lane > better && own.overlaps(staged[tile + better], threshold));
        if (lane == 0) rivals[better] = worse;
      }
      __syncthreads();
      if (warp == 0) {
        u32 alive = ~0u;
        UNROLL for (int other = 0; other < WARPS; ++other) alive &= ~beaten[other];
        UNROLL for (int better = 0; better < 32; ++better) alive &= ~(rivals[better] & -(alive >> better & 1));
        const i32 place = count + __popc(alive & ((1u << lane) - 1));
        if ((alive >> lane & 1) && place < most) kept[place] = own, chosen[group * room + place] = own.index;
        if (lane == 0) total = op::minimum<i32>(count + __popc(alive), most);
      }
      __syncthreads();
      count = total;
    }
    if (threadIdx.x == 0) counts[group] = count;
  }
}

// One row of image, class and box for each that was chosen.
template <int THREADS>
DEVICE void list_chosen(Grid grid, idx groups, idx classes, idx room, const i32* chosen, const i32* counts, i32* rows,
                        i64* total) {
  for (idx group = grid.block; group < groups; group += grid.size) {
    const idx first = sum_before<THREADS>(counts, group), count = counts[group];
    for (idx at = threadIdx.x; at < count; at += THREADS) {
      i32* row = rows + 3 * (first + at);
      row[0] = group / classes, row[1] = group % classes, row[2] = chosen[group * room + at];
    }
    if (group == groups - 1 && threadIdx.x == 0) *total = first + count;
  }
}

template <int BYTES> struct AtomicWord { using type = u32; };
template <> struct AtomicWord<8> { using type = u64; };

template <class T, class Join>
DEVICE void join_atomically(T* cell, T value, Join join) {
  using Word = typename AtomicWord<sizeof(T)>::type;
  Word* word = reinterpret_cast<Word*>(cell);
  for (Word seen = *word;;) {
    const Word found = atomicCAS(word, seen, bit_cast<Word>(T(join(bit_cast<T>(seen), value))));
    if (found == seen) return;
    seen = found;
  }
}
DEVICE void join_atomically(float* cell, float value, op::add_of) { atomicAdd(cell, value); }
DEVICE void join_atomically(double* cell, double value, op::add_of) { atomicAdd(cell, value); }
DEVICE void join_atomically(i32* cell, i32 value, op::add_of) { atomicAdd(cell, value); }
DEVICE void join_atomically(i64* cell, i64 value, op::add_of) { atomicAdd(reinterpret_cast<u64*>(cell), u64(value)); }
DEVICE void join_atomically(i32* cell, i32 value, op::maximum_of) { atomicMax(cell, value); }

// An update whose row is negative is left out.
template <int THREADS, class T, class Row, class Update, class Join>
DEVICE void combine_rows(Grid grid, idx count, idx width, T* table, Row row_of, Update update, Join join) {
  EACH(at, count * width) {
    const idx number = uidx(at) / uidx(width), column = uidx(at) % uidx(width), row = row_of(number);
    if (row >= 0) join_atomically(table + row * width + column, T(update(number, column)), join);
  }
}

// Where RoiAlign samples one bin along one axis.
struct BinSamples {
  float start, side, count, skipped;
  idx size, visited;

  DEVICE BinSamples(float low, float high, bool centered, idx bins, idx bin, idx ratio, idx size) : size(size) {
    side = (centered ? high - low : op::maximum(high - low, 1.f)) / bins;
    start = low + __fmul_rn(bin, side);
    count = ratio > 0 ? ratio : fmaxf(ceilf(side), 0);
    // Adaptive samples are over half a cell apart, so only so many lie inside, however large the region is.
    const float most = ratio > 0 ? ratio : 2 * size + 8;
    skipped = count > most ? fmaxf(floorf((-1 - start) / side * count) - 2, 0) : 0;
    visited = fminf(fmaxf(count - skipped, 0), most);
  }
  // False for a sample outside the image. `weight` is that of the cell after `cell`.
  DEVICE bool locate(idx sample, idx& cell, idx& next, float& weight) const {
    const float position = start + (skipped + sample + 0.5f) * side / count;
    if (!(position >= -1 && position <= size)) return false;
    const float inside = fminf(fmaxf(position, 0), size - 1);
    cell = op::minimum<idx>(inside, size - 1);
    next = op::minimum<idx>(cell + 1, size - 1);
    weight = inside - cell;
    return true;
  }
};

// As ONNX's tests expect, the maximum is that of the weighted corners.
template <bool MAXIMUM, class Pixel>
DEVICE float pool_bin(const BinSamples& down, const BinSamples& across, Pixel pixel) {
  const bool has_outside = down.visited < down.count || across.visited < across.count || !down.visited || !across.visited;
  float result = MAXIMUM && !has_outside ? -INFINITE : 0;
  for (idx i = 0; i < down.visited; ++i)
    for (idx j = 0; j < across.visited; ++j) {
      idx top, bottom, left, right;
      float y, x, a = 0, b = 0, c = 0, d = 0;
      if (down.locate(i, top, bottom, y) && across.locate(j, left, right, x)) {
        a = (1 - y) * (1 - x) * pixel(top, left), b = (1 - y) * x * pixel(top, right);
        c = y * (1 - x) * pixel(bottom, left), d = y * x * pixel(bottom, right);
      }
      result = MAXIMUM ? op::maximum(result, op::maximum(op::maximum(a, b), op::maximum(c, d))) : result + (a + b + c + d);
    }
  return MAXIMUM ? result : result / fmaxf(down.count * across.count, 1);
}

struct Pooling { idx channels, height, width, rows, columns, ratio; float scale; bool centered; };

// `out` is [regions, rows, columns, channels].
template <bool MAXIMUM, int THREADS, class T, class Pixel, class Corner, class Image>
DEVICE void align_regions(Grid grid, idx regions, Pooling p, T* out, Pixel pixel, Corner corner, Image image_of) {
  EACH(at, regions * p.rows * p.columns * p.channels) {
    const idx channel = uidx(at) % uidx(p.channels), bin = uidx(at) / uidx(p.channels);
    const idx column = uidx(bin) % uidx(p.columns), row = uidx(bin) / uidx(p.columns) % uidx(p.rows);
    const idx region = uidx(bin) / uidx(p.columns * p.rows), image = image_of(region);
    float edges[4];
    UNROLL for (int edge = 0; edge < 4; ++edge)
      edges[edge] = __fmul_rn(corner(region, edge), p.scale) - (p.centered ? 0.5f : 0);
    const BinSamples down(edges[1], edges[3], p.centered, p.rows, row, p.ratio, p.height);
    const BinSamples across(edges[0], edges[2], p.centered, p.columns, column, p.ratio, p.width);
    out[at] = pool_bin<MAXIMUM>(down, across, [&](idx y, idx x) { return pixel(image, channel, y, x); });
  }
}
