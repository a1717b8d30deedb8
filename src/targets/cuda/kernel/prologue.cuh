#pragma once

// Runs small loop stages, such as the norm of a few rows, before a product and in its kernel. Meanwhile the weights
// load. The first blocks take one item of rows each, leave the results in workspace, and tell every block so.
//
// Nothing ensures that all blocks are resident at once, so waiting could deadlock. A block that has waited too long
// therefore runs all of the items itself. It stores the same bits as the others do, so it cannot disturb them.

#include "targets/cuda/kernel/arrival.cuh"

namespace kernel {

constexpr int kPrologueThreads = 32 * Config::kConsumerWarps;

/// What a word holds once its reader has stopped waiting. The writer must then clear it.
FN u64 abandoned(const u64& word) { return arrived(word) + 1; }

FN u64 exchange(u64& word, u64 value) {
  u64 old;
  asm volatile("atom.relaxed.gpu.exch.b64 %0, [%1], %2;" : "=l"(old) : "l"(&word), "l"(value) : "memory");
  return old;
}

FN void fence_for_other_blocks() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

FN u64& arrival_of(const Parameters& p, int item, int reader) {
  return prologue_arrivals(p)[reader * p.prologue_items + item];
}

/// Returns whether the item arrived.
FN bool wait_for_item(const Parameters& p, int item) {
  u64& word = arrival_of(p, item, blockIdx.x);
  bool is_there = false;
  ROLLED for (int poll = 0; poll < Config::kProloguePolls && !is_there; ++poll) is_there = has_arrived(word);
  if (!is_there) {
    if (exchange(word, abandoned(word)) != arrived(word)) return false;
    fence_for_other_blocks();
  }
  clear_arrival(word);
  return true;
}

/// Announces this block's item, if it has one. Returns whether the item that this thread waits for has arrived.
FN bool trade_arrivals(const Parameters& p, int thread) {
  const int readers = blockIdx.x < p.prologue_items ? gridDim.x : 0;
  const auto for_each_reader = [&](auto action) {
    UNROLL for (int i = 0; i < Config::kPrologueReaders; ++i) {
      const int reader = thread + i * kPrologueThreads;
      if (reader < readers) action(i, arrival_of(p, blockIdx.x, reader));
    }
  };
  if (readers > 0) fence_for_other_blocks();
  u64 before[Config::kPrologueReaders];
  for_each_reader([&](int i, u64& word) { before[i] = exchange(word, arrived(word)); });
  // The exchanges' old values are used only after the wait, so that the two trips to memory overlap.
  const bool has_item = thread >= p.prologue_items || wait_for_item(p, thread);
  for_each_reader([&](int i, u64& word) {
    if (before[i] == abandoned(word)) clear_arrival(word);
  });
  return has_item;
}

/// Asks L2 for this block's rows, which is safe while the previous kernel still runs.
FN void prefetch_for_prologue(const Parameters& p, int thread) {
  if (blockIdx.x < p.prologue_items) run_rows<true>(p, blockIdx.x, {thread, 0});
}

/// All threads of the warps that multiply call this. When it returns, the whole prologue's results can be loaded.
FN void run_prologue(const Parameters& p, int thread) {
  // If the prologue is one item of statistics, it is quicker for every block to compute them than to wait. That does
  // not hold for rows of A, since all blocks' stores to the same addresses would queue.
  ROLLED for (bool runs_all = !Config::kPrologueWritesA && p.prologue_items == 1;; runs_all = true) {
    const int end = runs_all ? p.prologue_items : min(int(blockIdx.x) + 1, p.prologue_items);
    ROLLED for (int item = runs_all ? 0 : blockIdx.x; item < end; ++item)
        run_rows<false>(p, item, {thread, Config::kPrologueAt});
    all_of_threads<kPrologueThreads>(true);
    // The vote shows ptxas that a warp leaves together. Without it, ptxas serialises a decoding mainloop's wgmma.
    if (runs_all || __all_sync(~0U, all_of_threads<kPrologueThreads>(trade_arrivals(p, thread)))) break;
  }
  if constexpr (Config::kPrologueFeedsTma) fence_async_proxy_global();
}

}  // namespace kernel
