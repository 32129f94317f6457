// The instructions that C++ has no words for. Bulk copies exist from sm_90, and are not reached before.
#pragma once

#include <cuda/ptx>

#include "core/ring.hpp"

namespace ferry::gpu::ptx {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define FERRY_SM90(...) __VA_ARGS__
#else
#define FERRY_SM90(...)
#endif

namespace cp = ::cuda::ptx;

// NOLINTBEGIN(misc-unused-parameters, misc-const-correctness): the linter sees neither sm_90 nor assembly

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// A barrier of `threads` threads. Number 0 is `__syncthreads`.
__device__ inline void sync_team(i32 number, i32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts toward such a barrier, and orders this thread's earlier accesses before it, without waiting.
__device__ inline void arrive_in_team(i32 number, i32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The vote tells the compiler that the whole warp has one answer: see `Warp::converge`.
__device__ inline bool any_in_team(i32 number, i32 threads, bool yes) {
  u32 any = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(number), "r"(threads), "r"(yes ? 1U : 0U)
               : "memory");
  return __any_sync(~0U, any != 0) != 0;
}

// See `Warp::converge`. What convinces the compiler is an `aligned` instruction. This one needs no barrier of
// the block, and is dropped in the end, as its result is not used.
__device__ inline void converge() {
  __syncwarp();
  asm volatile("{ .reg .b32 r; movmatrix.sync.aligned.m8n8.trans.b16 r, %0; }" ::"r"(0) : "memory");
}

// True in one lane. The compiler then knows that the operands of a bulk copy are the warp's own.
__device__ inline bool elect() {
  u32 elected = 0;
  FERRY_SM90(asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected)));
  return elected != 0;
}

__device__ inline void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ inline void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ inline u64 evict_first() {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline u64 evict_normal() {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Lets the stream's next kernel start, if it was launched to allow that. It then waits for this one to end.
__device__ inline void release_next_kernel() {
  FERRY_SM90(asm volatile("griddepcontrol.launch_dependents;"));
}
__device__ inline void wait_for_last_kernel() {
  FERRY_SM90(asm volatile("griddepcontrol.wait;" :: : "memory"));
}

// An mbarrier that one thread arrives at, and that bulk loads report their bytes to.

__device__ inline void init_barrier(u64* barrier) { FERRY_SM90(cp::mbarrier_init(barrier, 1)); }

__device__ inline void retire_barrier(u64* barrier) {
  FERRY_SM90(asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory"));
}

__device__ inline void arrive_expecting(u64* barrier, u32 bytes) {
  FERRY_SM90(cp::mbarrier_arrive_expect_tx(cp::sem_release, cp::scope_cta, cp::space_shared, barrier, bytes));
}

// Needs no deadline: it waits for memory, not for a peer.
__device__ inline void wait_for_phase(u64* barrier, u32 parity) {
  FERRY_SM90(while (!cp::mbarrier_try_wait_parity(barrier, parity)){});
}

// Bulk copies take addresses and sizes that are multiples of 16. CCCL's wrappers take no cache policy.

// Few rows are read twice, so whatever is loaded may leave the cache first.

__device__ inline void bulk_prefetch(const byte* global, i32 bytes) {
  FERRY_SM90(asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
                          "r"(bytes), "l"(evict_first())));
}

__device__ inline void bulk_load(byte* shared, const byte* global, i32 bytes, u64* barrier) {
  FERRY_SM90(
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
                   "[%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                   "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(evict_first()) : "memory"));
}

__device__ inline void bulk_store(byte* global, const byte* shared, i32 bytes, core::Reuse reuse) {
  const u64 policy = reuse == core::Reuse::soon ? evict_normal() : evict_first();
  FERRY_SM90(asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes), "l"(policy) : "memory"));
}

__device__ inline void commit_stores() { FERRY_SM90(cp::cp_async_bulk_commit_group()); }

// Until this thread's bulk stores have read their shared memory.
__device__ inline void wait_for_store_reads() {
  FERRY_SM90(cp::cp_async_bulk_wait_group_read(cp::n32_t<0>()));
}

// Until their writes are complete as well.
__device__ inline void wait_for_stores() { FERRY_SM90(cp::cp_async_bulk_wait_group(cp::n32_t<0>())); }

// Bulk copies run in the async proxy. No barrier or flag orders them against ordinary accesses without these.

__device__ inline void fence_global_proxy() { FERRY_SM90(cp::fence_proxy_async(cp::space_global)); }
__device__ inline void fence_shared_proxy() { FERRY_SM90(cp::fence_proxy_async(cp::space_shared)); }

// NOLINTEND(misc-unused-parameters, misc-const-correctness)
#undef FERRY_SM90

}  // namespace ferry::gpu::ptx
