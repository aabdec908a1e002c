// Precompiled for every kernel. The slow templates are compiled once, with optimization, in fibers.cpp.
#ifndef INDEX_BITS
#define INDEX_BITS 32
#endif
#include "fibers.h"
#include "product.cuh"
#include "attention.cuh"

#ifndef INSTANCE
#define INSTANCE extern template
#endif
#define MMA(A, B, C) INSTANCE void warp_mma(A*, B*, C*, const u32 (&)[4], u32, u32);
MMA(f16, f16, float) MMA(bf16, bf16, float) MMA(i8, i8, i32) MMA(i8, u8, i32) MMA(u8, i8, i32) MMA(u8, u8, i32)
INSTANCE void load_matrices<false>(u32 (&)[4], u32);
INSTANCE void load_matrices<true>(u32 (&)[4], u32);
