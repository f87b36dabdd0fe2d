// The instructions of sm_90a: mbarriers, bulk copies (TMA) and wgmma. Shared memory is named by
// 32-bit addresses. For any other target a kernel's body is a trap, which no plan launches.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

namespace pykernels::cuda::hopper {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilingForHopper = true;
#else
constexpr bool kCompilingForHopper = false;
#pragma nv_diag_suppress declared_but_not_referenced
#endif

constexpr int kGroupWarps = 4, kGroupThreads = kGroupWarps * kWarpSize;  // a warpgroup
constexpr int kBarrierBytes = 8;

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
PYKERNELS_DEVICE int warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / kWarpSize, 0); }

PYKERNELS_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Registers pass between the warpgroups of a block. All warps of the group must ask.
template <int kCount>
PYKERNELS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
PYKERNELS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Orders threads' accesses to shared memory with those of later bulk copies and wgmma.
PYKERNELS_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

PYKERNELS_DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// The whole block calls this, after the last init_barrier.
PYKERNELS_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
  __syncthreads();
}

// One arrival for the whole warp.
PYKERNELS_DEVICE void arrive(uint32_t barrier, bool wanted = true) {
  __syncwarp();
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :
               : "r"(barrier), "r"(lane_index() | !wanted)
               : "memory");
}

// The phase then completes when copies of so many bytes have landed.
PYKERNELS_DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

PYKERNELS_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

PYKERNELS_DEVICE void copy_bytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(to), "l"(global_address(from)), "r"(bytes), "r"(barrier)
      : "memory");
}

// A map must be part of a __grid_constant__ parameter. Coordinates come innermost first.
PYKERNELS_DEVICE void copy_box(uint32_t to, const CUtensorMap& map, int x, int y,
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

PYKERNELS_DEVICE void copy_box(uint32_t to, const CUtensorMap& map, const int (&at)[5],
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(to), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier)
      : "memory");
}

// What TMA and wgmma do to an address in rows of kRowBytes.
template <int kRowBytes>
PYKERNELS_DEVICE uint32_t swizzle(uint32_t address) {
  return address ^ (address >> 3 & (kRowBytes - kChunkBytes));
}

// Describes dense, swizzled rows to wgmma, which takes 18 bits of an address. A transposed matrix
// that is wider than a row continues `next_rows` bytes on.
template <int kRowBytes>
PYKERNELS_DEVICE uint64_t describe_matrix(uint32_t address, uint32_t next_rows = 0) {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  constexpr uint64_t kHigh = (kRowBytes == 128 ? 1u : 2u) << 30 | 8 * kRowBytes >> 4;
  return kHigh << 32 | (next_rows >> 4 << 16 | (address & 0x3ffff) >> 4);
}

PYKERNELS_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PYKERNELS_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPendingGroups>
PYKERNELS_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// sums (64 x kColumns) += a (64 x 16) * b (16 x kColumns), by a whole warpgroup. A warp has 16
// rows, laid out as for mma.sync. A row of b in memory is one column or, if kTransposed, one depth.
template <class T, int kColumns, bool kTransposed>
PYKERNELS_DEVICE void start_product(float (&sums)[kColumns / 2], const uint32_t (&a)[4],
                                    uint64_t b) {
#define PYKERNELS_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define PYKERNELS_SUMS_16(i) \
  PYKERNELS_SUMS_4(i), PYKERNELS_SUMS_4(i + 4), PYKERNELS_SUMS_4(i + 8), PYKERNELS_SUMS_4(i + 12)
#define PYKERNELS_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PYKERNELS_FIRST_32 \
  PYKERNELS_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PYKERNELS_FIRST_64                                                           \
  PYKERNELS_FIRST_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PYKERNELS_WGMMA_AS(types, shape, operands, ...)                                       \
  asm volatile("{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned." shape \
               ".f32." types " " operands "; }"                                               \
               : __VA_ARGS__                                                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposed ? 1 : 0))
#define PYKERNELS_WGMMA(...)                      \
  if constexpr (std::is_same_v<T, BFloat16>) {    \
    PYKERNELS_WGMMA_AS("bf16.bf16", __VA_ARGS__); \
  } else {                                        \
    PYKERNELS_WGMMA_AS("f16.f16", __VA_ARGS__);   \
  }
  if constexpr (kColumns == 32) {
    PYKERNELS_WGMMA("m64n32k16",
                    "{" PYKERNELS_FIRST_16 "}, {%16, %17, %18, %19}, %20, add, 1, 1, %21",
                    PYKERNELS_SUMS_16(0))
  } else if constexpr (kColumns == 64) {
    PYKERNELS_WGMMA("m64n64k16",
                    "{" PYKERNELS_FIRST_32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %37",
                    PYKERNELS_SUMS_16(0), PYKERNELS_SUMS_16(16))
  } else {
    static_assert(kColumns == 128);
    PYKERNELS_WGMMA(
        "m64n128k16", "{" PYKERNELS_FIRST_64 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %69",
        PYKERNELS_SUMS_16(0), PYKERNELS_SUMS_16(16), PYKERNELS_SUMS_16(32), PYKERNELS_SUMS_16(48))
  }
#undef PYKERNELS_SUMS_4
#undef PYKERNELS_SUMS_16
#undef PYKERNELS_FIRST_16
#undef PYKERNELS_FIRST_32
#undef PYKERNELS_FIRST_64
#undef PYKERNELS_WGMMA_AS
#undef PYKERNELS_WGMMA
}

}  // namespace pykernels::cuda::hopper
