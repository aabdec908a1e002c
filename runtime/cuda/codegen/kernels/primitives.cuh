// Everything that is PTX. No CUDA header is needed, so NVRTC compiles a kernel in tens of milliseconds.
#pragma once

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) unsigned char name[]
#define INFINITE __int_as_float(0x7f800000)

DEVICE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
// Rounds and saturates two numbers, and shifts them into a word from below. On 9.0, this is one instruction.
#define PUSH_BYTES(T, type)                                                    \
  DEVICE u32 push_bytes(T, float low, float high, u32 word) {                  \
    asm("cvt.pack.sat." type ".s32.b32 %0, %2, %1, %0;"                        \
        : "+r"(word) : "r"(__float2int_rn(low)), "r"(__float2int_rn(high)));   \
    return word;                                                               \
  }
PUSH_BYTES(i8, "s8")
PUSH_BYTES(u8, "u8")

DEVICE u32 to_f16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
DEVICE u32 to_bf16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
DEVICE u32 fma_f16_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// (word & mask) ^ flips. The compiler would make two instructions of it.
DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}
#if __CUDA_ARCH__ >= 890
#define HAS_FLOAT8
DEVICE u16 to_e4m3_pair(float low, float high) {  // it saturates
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif
DEVICE u32 to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900  // one instruction, where the other takes several
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}
DEVICE float max_or_nan(float a, float b) {
  float value;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(a), "f"(b));
  return value;
}
DEVICE float min_or_nan(float a, float b) {
  float value;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(a), "f"(b));
  return value;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Dependent launch: the next kernel may start now, and this one waits until the one before has finished.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The address and the size are multiples of 16. It helps only a kernel that starts early.
DEVICE void prefetch_to_l2(const void* source, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

DEVICE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Counters by which blocks order their work. Whoever acquires a count sees what was written before its release.
DEVICE u64 count_up(u64* counter) {
  u64 before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter) : "memory");
  return before;
}
DEVICE u64 count_up_in_order(u64* counter) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter) : "memory");
  return before;
}
DEVICE void release_count(u64* counter) { asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(counter) : "memory"); }
DEVICE u64 acquire_count(const u64* counter) {
  u64 count;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
  return count;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Sixteen bytes from global to shared memory, or zeros if not `inside`.
DEVICE void copy_async(u32 target, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(inside ? 16 : 0)
               : "memory");
}
// The same through the L1 cache, for windows that overlap.
DEVICE void copy_async_cached(u32 target, const void* source, bool inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(inside ? 16 : 0)
               : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int UNFINISHED>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Four 8x8 matrices of 16-bit cells; each lane gives the address of one row.
template <bool TRANSPOSED = false>
DEVICE void load_matrices(u32 (&m)[4], u32 row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

// One warp's c[16, 8] += a[16, 32 bytes] * b[8, 32 bytes]. The null pointers choose the types.
#define DEFINE_MMA(A, B, C, SHAPE_AND_TYPES, R)                                                            \
  DEVICE void warp_mma(A*, B*, C* c, const u32 (&a)[4], u32 b0, u32 b1) {                                  \
    asm("mma.sync.aligned." SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : R(c[0]), R(c[1]), R(c[2]), R(c[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                   \
  }
DEFINE_MMA(f16, f16, float, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
DEFINE_MMA(bf16, bf16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
DEFINE_MMA(tf32, tf32, float, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f")
DEFINE_MMA(i8, i8, i32, "m16n8k32.row.col.s32.s8.s8.s32", "+r")
DEFINE_MMA(i8, u8, i32, "m16n8k32.row.col.s32.s8.u8.s32", "+r")
DEFINE_MMA(u8, i8, i32, "m16n8k32.row.col.s32.u8.s8.s32", "+r")
DEFINE_MMA(u8, u8, i32, "m16n8k32.row.col.s32.u8.u8.s32", "+r")
#ifdef HAS_FLOAT8
DEFINE_MMA(e4m3, e4m3, float, "m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f")
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS
DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_warpgroup_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_warpgroup_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int UNFINISHED>
DEVICE void await_warpgroup_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}
// Keeps the compiler from moving a use of the accumulator across the wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
// Describes swizzled rows of 128, 64 or 32 bytes, in groups of eight. The swizzle follows the address, wherever they start.
template <int ROW_BYTES = 128, int GROUP_BYTES = 8 * ROW_BYTES>
DEVICE u64 tile_descriptor(u32 address) {
  constexpr u64 SWIZZLE = ROW_BYTES == 32 ? 3 : 128 / ROW_BYTES;
  return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(GROUP_BYTES / 16) << 32 | SWIZZLE << 62;
}

// d[64, 64 or 128] += a[64, 16] * b. In the last, a is in registers, b's rows are the inner axis, and only the first
// COLUMNS of 64 are computed.
#define EIGHT(d, at) "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), "+f"(d[at + 5]), \
                     "+f"(d[at + 6]), "+f"(d[at + 7])
#define THIRTY_TWO(d, at) EIGHT(d, at), EIGHT(d, at + 8), EIGHT(d, at + 16), EIGHT(d, at + 24)
#define SUMS_OF_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_OF_32 SUMS_OF_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_OF_48 SUMS_OF_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_OF_64 SUMS_OF_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_OF_128 SUMS_OF_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
                               "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MMA(T, N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" SUMS_OF_##N
#define MMA_BY_COLUMNS(T, N)                                                                 \
  if constexpr (COLUMNS == N)                                                                \
    asm volatile(MMA(T, N) "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                       \
                 : THIRTY_TWO(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#define DEFINE_WARPGROUP_MMA(T)                                                                                           \
  DEVICE void warpgroup_mma(T*, float (&d)[32], u64 a, u64 b, bool accumulate) {                                          \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;" MMA(T, 64) "}, %32, %33, add, 1, 1, 0, 0; }"                \
                 : THIRTY_TWO(d, 0) : "l"(a), "l"(b), "r"(int(accumulate)));                                              \
  }                                                                                                                       \
  DEVICE void warpgroup_mma(T*, float (&d)[64], u64 a, u64 b, bool accumulate) {                                          \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;" MMA(T, 128) "}, %64, %65, add, 1, 1, 0, 0; }"               \
                 : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32) : "l"(a), "l"(b), "r"(int(accumulate)));                           \
  }                                                                                                                       \
  template <int COLUMNS>                                                                                                  \
  DEVICE void warpgroup_mma_by_columns(T*, float* d, const u32* a, u64 b) {                                               \
    MMA_BY_COLUMNS(T, 16) MMA_BY_COLUMNS(T, 32) MMA_BY_COLUMNS(T, 48) MMA_BY_COLUMNS(T, 64)                               \
  }
DEFINE_WARPGROUP_MMA(f16)
DEFINE_WARPGROUP_MMA(bf16)

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE void load_from_block(u32 (&words)[4], u32 address, u32 rank) {
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
               "  ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [remote]; }"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "r"(rank) : "memory");
}
DEVICE void store_to_block(const u32 (&words)[4], u32 address, u32 rank) {
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
               "  st.shared::cluster.v4.u32 [remote], {%0, %1, %2, %3}; }"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address), "r"(rank) : "memory");
}

// A warpgroup's threads get this many registers each.
template <int COUNT>
DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers in shared memory. A lap ends when all have arrived and the expected bytes have landed.
DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// Before its memory is used again.
DEVICE void retire_barrier(u32 barrier) { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory"); }
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank) : "memory");
}
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// The bytes count at that block's barrier once they have landed.
DEVICE void send_to_block(float first, float second, u32 address, u32 barrier, u32 rank) {
  asm volatile("{ .reg .u32 remote, counted; mapa.shared::cluster.u32 remote, %2, %4; mapa.shared::cluster.u32 counted, %3, %4;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [remote], {%0, %1}, [counted]; }"
               ::"f"(first), "f"(second), "r"(address), "r"(barrier), "r"(rank) : "memory");
}
DEVICE void send_to_block(const u32 (&words)[4], u32 address, u32 barrier, u32 rank) {
  asm volatile("{ .reg .u32 remote, counted; mapa.shared::cluster.u32 remote, %4, %6; mapa.shared::cluster.u32 counted, %5, %6;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [remote], {%0, %1, %2, %3}, [counted]; }"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address), "r"(barrier), "r"(rank) : "memory");
}
// This arrives too.
DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Waits for the end of an even or an odd lap. At first, an odd one counts as ended.
DEVICE void await_barrier(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
               "  @!ended bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// The copy engine brings a box of a tensor to each of a cluster's BLOCKS. What lies outside the tensor is zero.
struct alignas(64) TensorMap { u64 words[16]; };
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
#define COPY_BOX "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
template <int BLOCKS>
DEVICE void copy_box(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z = 0, int u = 0, int v = 0) {
  if constexpr (BLOCKS == 1)
    asm volatile(COPY_BOX " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(u), "r"(v) : "memory");
  else
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(u), "r"(v),
                 "h"(u16((1 << BLOCKS) - 1)) : "memory");
}
#endif
