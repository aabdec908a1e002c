// Types, wide loads and stores, scalar functions and reductions for generated kernels.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
#if INDEX_BITS == 32
using idx = i32;
using uidx = u32;
#else
using idx = i64;
using uidx = u64;
#endif
struct f16;
struct bf16;
template <int EXPONENT>
struct float8;
struct tf32;
using e4m3 = float8<4>;
using e5m2 = float8<5>;

#include <primitives.cuh>

#define UNROLL _Pragma("unroll")
#define LANES(count) UNROLL for (int lane = 0; lane < count; ++lane)

DEVICE void follow_previous_kernel() {
  release_next_kernel();
  await_previous_kernel();
}

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct f16 {
  u16 bits;
  f16() = default;
  DEVICE f16(float value) : bits(pair(value, 0)) {}
  DEVICE operator float() const { return from_f16(bits); }
  static DEVICE u32 pair(float low, float high) { return to_f16_pair(low, high); }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  DEVICE bf16(float value) : bits(pair(value, 0)) {}
  DEVICE operator float() const { return bit_cast<float>(u32(bits) << 16); }
  static DEVICE u32 pair(float low, float high) { return to_bf16_pair(low, high); }
};

// A float32 that the tensor cores multiply with ten bits of its mantissa.
struct tf32 {
  float value;
  DEVICE operator float() const { return value; }
};

// e4m3 has no infinity and one NaN; e5m2 is the upper byte of a float16.
template <int EXPONENT>
struct float8 {
  static constexpr int MANTISSA = 7 - EXPONENT, BIAS = (1 << (EXPONENT - 1)) - 1, OVERFLOW = EXPONENT == 4 ? 0x7f : 0x7c;
  u8 bits;
  float8() = default;
  DEVICE float8(float value) {
#ifdef HAS_FLOAT8
    if constexpr (EXPONENT == 4) {
      bits = fabsf(value) > 464 ? 0x7f : u8(to_e4m3_pair(value, 0));
      return;
    }
#endif
    const u32 raw = bit_cast<u32>(value), size = raw & 0x7fffffff, dropped = 23 - MANTISSA;
    const u32 normal = (size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1) - ((127u - BIAS) << 23)) >> dropped;
    const u32 subnormal = u32(rintf(bit_cast<float>(size) * (1 << (BIAS - 1 + MANTISSA))));
    const u32 code = size < (128u - BIAS) << 23 ? subnormal : normal < OVERFLOW ? normal : OVERFLOW;
    bits = (raw >> 24 & 0x80) | (value != value ? 0x7f : code);
  }
  DEVICE operator float() const {
    if (EXPONENT == 5) return from_f16(bits << 8);
    return (bits & 0x7f) == 0x7f ? from_f16(0x7e00) : from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
  }
};

// Two elements to a byte, the first in the low half.
template <bool SIGNED>
struct nibbles {
  u8 bits;
  static DEVICE i32 from(u32 word, int at) { return SIGNED ? i32(word << (28 - 4 * at)) >> 28 : i32(word >> 4 * at & 15); }
};
using i4 = nibbles<true>;
using u4 = nibbles<false>;

template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T items[COUNT];
};
template <int BYTES>
struct Words { using type = Vector<u32, BYTES / 4>; };
template <>
struct Words<2> { using type = Vector<u16, 1>; };
template <>
struct Words<1> { using type = Vector<u8, 1>; };

template <class T>
DEVICE T element(const T* data, idx at) { return data[at]; }
template <bool SIGNED>
DEVICE i32 element(const nibbles<SIGNED>* data, idx at) { return nibbles<SIGNED>::from(data[at >> 1].bits, at & 1); }

template <int BYTES>
DEVICE typename Words<BYTES>::type load_words(const void* data, bool inside) {
  typename Words<BYTES>::type words = {};
  if (inside) words = *static_cast<const typename Words<BYTES>::type*>(data);
  return words;
}

template <class R, int COUNT, class T>
DEVICE void load(R (&values)[COUNT], const T* data, idx at, bool inside) {
  const auto stored = bit_cast<Vector<T, COUNT>>(load_words<sizeof(T) * COUNT>(data + at, inside));
  LANES(COUNT) values[lane] = stored.items[lane];
}
// A nibble is placed in a float's mantissa, which is several times faster than a conversion.
template <int COUNT, bool SIGNED>
DEVICE void load(float (&values)[COUNT], const nibbles<SIGNED>* data, idx at, bool inside) {
  const auto words = load_words<COUNT / 2>(data + (at >> 1), inside);
  LANES(COUNT) {
    const u32 unsigned_word = (words.items[lane / 8] ^ (SIGNED ? 0x88888888 : 0)) >> lane % 8 / 4 * 16;
    const int shift = lane % 4 * 4;
    const float one = 1 << (23 - shift);
    values[lane] = bit_cast<float>((unsigned_word & 15 << shift) | bit_cast<u32>(one)) - (one + 8 * SIGNED);
  }
}

template <class T, class R, int COUNT>
DEVICE void store(T* data, idx at, const R (&values)[COUNT]) {
  using Stored = typename Words<sizeof(T) * COUNT>::type;
  Vector<T, COUNT> narrowed;
  LANES(COUNT) narrowed.items[lane] = values[lane];
  *reinterpret_cast<Stored*>(data + at) = bit_cast<Stored>(narrowed);
}
template <class T, int COUNT>
DEVICE void store_pairs(T* data, const float (&values)[COUNT]) {
  Vector<u32, COUNT / 2> pairs;
  LANES(COUNT / 2) pairs.items[lane] = T::pair(values[2 * lane], values[2 * lane + 1]);
  *reinterpret_cast<Vector<u32, COUNT / 2>*>(data) = pairs;
}
template <int COUNT>
DEVICE void store(f16* data, idx at, const float (&values)[COUNT]) { store_pairs(data + at, values); }
template <int COUNT>
DEVICE void store(bf16* data, idx at, const float (&values)[COUNT]) { store_pairs(data + at, values); }

template <int COUNT>
DEVICE void store_saturated(e4m3* data, idx at, const float (&values)[COUNT]) {
#ifdef HAS_FLOAT8
  u16 pairs[COUNT / 2];
  LANES(COUNT / 2) pairs[lane] = to_e4m3_pair(values[2 * lane], values[2 * lane + 1]);
  store(reinterpret_cast<u16*>(data + at), 0, pairs);
#else
  float clamped[COUNT];
  LANES(COUNT) clamped[lane] = min_or_nan(max_or_nan(values[lane], -448), 448);
  store(data, at, clamped);
#endif
}

// An index out of range reads the first element instead, and the run is reported as failed.
DEVICE idx checked_index(i64 index, idx size, bool used, int* fault) {
  if (index < 0) index += size;
  if (u64(index) < u64(size)) return index;
  if (used) *fault = 1;
  return 0;
}

// Adding this to a small number leaves it, rounded to the nearest even, in the low bits. Conversions are slower.
constexpr float ROUNDER = 12582912;
constexpr i32 ROUNDER_BITS = 0x4b400000;
template <class T> DEVICE float as_float(T x) { return x; }
DEVICE float as_float(u8 x) { return bit_cast<float>(ROUNDER_BITS | x) - ROUNDER; }
DEVICE float as_float(i8 x) { return bit_cast<float>(ROUNDER_BITS | (u8(x) ^ 128)) - (ROUNDER + 128); }

template <class T, int COUNT>
DEVICE void quantize_lanes(T (&codes)[COUNT], const float (&steps)[COUNT]) {
  Vector<u32, COUNT / 4> words;
  LANES(COUNT / 4) {
    const float* four = steps + 4 * lane;
    words.items[lane] = push_bytes(T(), four[0], four[1], push_bytes(T(), four[2], four[3], 0));
  }
  LANES(COUNT) codes[lane] = words.items[lane / 4] >> lane % 4 * 8;
}

constexpr float LOG2_E = 1.4426950408889634f;
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// As NumPy has them.
namespace op {
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
DEVICE float maximum(float a, float b) { return max_or_nan(a, b); }
DEVICE float minimum(float a, float b) { return min_or_nan(a, b); }
template <class T> DEVICE T absolute(T x) { return x < T(0) ? T(-x) : x; }
DEVICE float absolute(float x) { return fabsf(x); }
DEVICE double absolute(double x) { return fabs(x); }
template <class T> DEVICE T sign(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }
template <class T> DEVICE T fmod(T a, T b) { return b == 0 || (T(-1) < T(0) && b == T(-1)) ? 0 : a % b; }
DEVICE float fmod(float a, float b) { return fmodf(a, b); }
DEVICE double fmod(double a, double b) { return ::fmod(a, b); }
template <class T> DEVICE T remainder(T a, T b) {
  const T rest = op::fmod(a, b);
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}
template <class T> DEVICE T floor_divide(T a, T b) { return b == 0 ? 0 : a / b - (op::fmod(a, b) != op::remainder(a, b)); }
DEVICE float floor_divide(float a, float b) { return rintf((a - op::remainder(a, b)) / b); }
DEVICE double floor_divide(double a, double b) { return rint((a - op::remainder(a, b)) / b); }
template <class T> DEVICE T power(T base, T exponent) {
  u64 result = 1;
  for (u64 factor = base; exponent > 0; exponent /= 2, factor *= factor) result *= exponent & 1 ? factor : 1;
  return result;
}
DEVICE float power(float base, float exponent) { return powf(base, exponent); }
DEVICE double power(double base, double exponent) { return pow(base, exponent); }
template <class T> DEVICE T left_shift(T x, T bits) { return u64(bits) < 8 * sizeof(T) ? T(u64(x) << bits) : T(0); }
template <class T> DEVICE T right_shift(T x, T bits) { return u64(bits) < 8 * sizeof(T) ? T(x >> bits) : T(-(x < T(0))); }

template <int LOWEST> DEVICE i32 quantize(float steps, i32 zero) {
  return bit_cast<i32>(fminf(fmaxf(steps, LOWEST - zero), LOWEST + 255 - zero) + ROUNDER) + zero;
}

DEVICE float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.7071067811865476f)); }
DEVICE float gelu_argument(float x) { return x * (0.7978845608028654f + 0.035677408136300125f * x * x); }
DEVICE float gelu_tanh(float x) { return 0.5f * x * (1 + tanhf(gelu_argument(x))); }
DEVICE float half_gated(float x, float argument) { return 0.5f * x + 0.5f * x * fast_tanh(argument); }
// A fit that stays within 3e-5 of the exact function.
DEVICE float fast_gelu(float x) {
  const float square = fminf(x * x, 36);
  return half_gated(x, x * (0.79749722f + square * (0.03701535f - square * 0.00035309475f)));
}
DEVICE float fast_gelu_tanh(float x) { return half_gated(x, gelu_argument(x)); }

struct add_of { template <class T> DEVICE T operator()(T a, T b) const { return a + b; } };
struct multiply_of { template <class T> DEVICE T operator()(T a, T b) const { return a * b; } };
struct maximum_of { template <class T> DEVICE T operator()(T a, T b) const { return maximum(a, b); } };
struct minimum_of { template <class T> DEVICE T operator()(T a, T b) const { return minimum(a, b); } };
}  // namespace op

// Combines the values of SIZE threads that lie SPACING apart, lane by lane, and gives each of them the results.
template <int SIZE, int SPACING, int THREADS, class T, int COUNT, class Join>
DEVICE void join_lanes(T (&values)[COUNT], Join join) {
  constexpr int SPAN = SIZE * SPACING;
  UNROLL for (int distance = SPACING; distance < SPAN && distance < 32; distance *= 2)
    LANES(COUNT) values[lane] = join(values[lane], T(__shfl_xor_sync(~0u, +values[lane], distance)));
  if constexpr (SPAN > 32) {
    // Each warp leaves SPACING results, and then its threads share out those of the team's warps.
    constexpr int RESULTS = SPAN / 32 * SPACING, TAKEN = RESULTS < 32 ? RESULTS : 32;
    __shared__ T partial[COUNT][THREADS / 32 * SPACING];
    const int first = threadIdx.x / SPAN * RESULTS + threadIdx.x % TAKEN;
    __syncthreads();
    if (threadIdx.x % 32 < SPACING) LANES(COUNT) partial[lane][threadIdx.x / 32 * SPACING + threadIdx.x % 32] = values[lane];
    __syncthreads();
    LANES(COUNT) {
      values[lane] = partial[lane][first];
      UNROLL for (int other = TAKEN; other < RESULTS; other += TAKEN) values[lane] = join(values[lane], partial[lane][first + other]);
    }
    join_lanes<TAKEN / SPACING, SPACING, THREADS>(values, join);
  }
}

template <int SIZE, int SPACING, int THREADS, class T, class Join>
DEVICE T across_team(T value, Join join) {
  T values[1] = {value};
  join_lanes<SIZE, SPACING, THREADS>(values, join);
  return values[0];
}
