// Precompiled for every kernel. The slow templates are compiled once, with optimization, in fibers.cpp.
#ifndef INDEX_BITS
#define INDEX_BITS 32
#endif
#include "fibers.h"
#include "split_product.cuh"
#include "recurrent.cuh"
#include "attention.cuh"
#include "attention_pipeline.cuh"
#include "few_rows.cuh"
#include "pipeline.cuh"
#include "selection.cuh"
#include "single_query.cuh"

#ifndef INSTANCE
#define INSTANCE extern template
#endif
#define MMA(A, B, C) \
  INSTANCE void warp_mma(A*, B*, C*, const u32 (&)[4], u32, u32); \
  INSTANCE void warpgroup_mma(A*, B*, C*, int, u64, u64, bool);
MMA(tf32, tf32, float) MMA(e4m3, e4m3, float)
MMA(f16, f16, float) MMA(bf16, bf16, float) MMA(i8, i8, i32) MMA(i8, u8, i32) MMA(u8, i8, i32) MMA(u8, u8, i32)
INSTANCE void warpgroup_mma_by_columns(f16*, float*, int, const u32*, u64);
INSTANCE void warpgroup_mma_from_registers(bf16*, float*, int, const u32*, u64);
INSTANCE void warpgroup_mma_from_registers(tf32*, float*, int, const u32*, u64);
INSTANCE void load_matrices<false>(u32 (&)[4], u32);
INSTANCE void load_matrices<true>(u32 (&)[4], u32);
