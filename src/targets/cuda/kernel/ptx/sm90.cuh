#pragma once

// Wrappers for the instructions that Hopper added: clusters, mbarriers, TMA, and the control of wgmma.

#include "targets/cuda/kernel/ptx/common.cuh"

struct alignas(64) TensorMap {
  u64 words[16];
};

FN void store_matrices(u32 offset, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(offset)), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

/// The shared memory of the block that has `rank` in this cluster.
FN const char* shared_of_block(u32 rank) {
  const char* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}

/// True in one lane of the warp, always the same one. Guard TMA copies with this: if the guard is `lane() == 0`, ptxas
/// wraps each copy in a loop over the lanes.
FN bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

/// An mbarrier in shared memory.
struct Barrier {
  u32 address;

  FN void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  FN void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  FN void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Arrives once all that this thread has so far asked of cp.async is in shared memory.
  FN void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  FN void arrive_in_block(u32 rank) const {
    asm volatile(
        "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  /// Writes a word of another block's shared memory, and arrives on that block's barrier once it is there.
  FN void send_to_block(u32 rank, u32 offset, u32 word) const {
    asm volatile(
        "{.reg .b32 b, w; mapa.shared::cluster.u32 b, %0, %2; mapa.shared::cluster.u32 w, %1, %2;"
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [b], 4;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [w], %3, [b];}" ::"r"(address),
        "r"(shared_address(offset)), "r"(rank), "r"(word)
        : "memory");
  }
  FN bool has_completed(u32 parity) const {
    u32 completed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(completed)
                 : "r"(address), "r"(parity)
                 : "memory");
    return completed;
  }
  FN void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

FN void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
FN void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
/// A `cluster_sync` that also makes each block's earlier writes visible to the others.
FN void cluster_sync_and_fence() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
FN void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
FN void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

FN void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// TMA copies of a box whose corner has `kRank` coordinates. Every asm statement is passed five coordinates, and ignores
// the extra ones, so that the operands after them have the same numbers at every rank.
#define POSTLUDE_CORNER "l"(&map), "r"(c[0]), "r"(c[1]), "r"(c[2 % kRank]), "r"(c[3 % kRank]), "r"(c[4 % kRank])
#define POSTLUDE_BY_RANK(head, tail, before, after, ...)                                                        \
  if constexpr (kRank == 2)                                                                                     \
    asm volatile(head ".2d" tail before "[%0, {%1,%2}]" after ::POSTLUDE_CORNER, __VA_ARGS__ : "memory");       \
  if constexpr (kRank == 3)                                                                                     \
    asm volatile(head ".3d" tail before "[%0, {%1,%2,%3}]" after ::POSTLUDE_CORNER, __VA_ARGS__ : "memory");    \
  if constexpr (kRank == 4)                                                                                     \
    asm volatile(head ".4d" tail before "[%0, {%1,%2,%3,%4}]" after ::POSTLUDE_CORNER, __VA_ARGS__ : "memory"); \
  if constexpr (kRank == 5)                                                                                     \
  asm volatile(head ".5d" tail before "[%0, {%1,%2,%3,%4,%5}]" after ::POSTLUDE_CORNER, __VA_ARGS__ : "memory")

template <int kRank>
FN void tma_load(u32 offset, const TensorMap& map, const int (&c)[kRank], Barrier done) {
  POSTLUDE_BY_RANK("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes", " [%6], ", ", [%7];",
                   "r"(shared_address(offset)), "r"(done.address));
}

/// A load with the evict-first policy, for data that no other block will read from L2. Any policy, even the normal one,
/// slows the loads of data that other blocks read at the same time.
template <int kRank>
FN void tma_load_evict_first(u32 offset, const TensorMap& map, const int (&c)[kRank], Barrier done) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  POSTLUDE_BY_RANK("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint",
                   " [%6], ", ", [%7], %8;", "r"(shared_address(offset)), "r"(done.address), "l"(policy));
}

/// Loads a box to the same offset in both blocks of a cluster, and signals `done` in each.
template <int kRank>
FN void tma_multicast(u32 offset, const TensorMap& map, const int (&c)[kRank], Barrier done) {
  POSTLUDE_BY_RANK("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
                   " [%6], ", ", [%7], %8;", "r"(shared_address(offset)), "r"(done.address), "h"(u16(0b11)));
}

template <int kRank>
FN void tma_prefetch(const TensorMap& map, const int (&c)[kRank]) {
  POSTLUDE_BY_RANK("cp.async.bulk.prefetch.tensor", ".L2.global", " ", ";", "n"(0));
}

template <int kRank>
FN void tma_store(u32 offset, const TensorMap& map, const int (&c)[kRank]) {
  POSTLUDE_BY_RANK("cp.async.bulk.tensor", ".global.shared::cta.bulk_group", " ", ", [%6];",
                   "r"(shared_address(offset)));
}

FN void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but `kPending` groups of stores have read their shared memory.
template <int kPending>
FN void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// TMA and wgmma reach shared memory through the async proxy, and barriers alone do not order that with ordinary loads,
/// stores and cp.async. This orders those that precede it before the async proxy's accesses that follow it.
FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// wgmma itself names each of its accumulator registers, so it is generated for the tile's width.
FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups of wgmma are still running.
template <int kPending>
FN void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving a read of `x` above this point.
FN void fence_register(f32& x) { asm volatile("" : "+f"(x)::"memory"); }
FN void fence_register(i32& x) { asm volatile("" : "+r"(x)::"memory"); }

// A warpgroup lowers its registers for each thread to `kCount`, so that another can raise its own.
template <int kCount>
FN void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
FN void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
