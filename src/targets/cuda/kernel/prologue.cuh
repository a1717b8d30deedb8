#pragma once

// Runs small loop stages, such as the norm of a few rows, before a product and in its kernel. Meanwhile the weights
// load. The first blocks take one item of rows each, leave the results in workspace, and tell every block so.
//
// Nothing ensures that all blocks are resident at once. So one that has waited too long runs all of the items itself.
// It writes the same bits as the others do, and cannot disturb them.

#include "targets/cuda/kernel/arrival.cuh"

namespace kernel {

constexpr int kPrologueThreads = 32 * Config::kConsumerWarps;

/// What a word holds once its reader has stopped waiting. The writer must then clear it.
FN u64 abandoned(const u64& word) { return arrived(word) + 1; }

FN u64 exchange(u64& word, u64 value) {
  u64 old;
  asm volatile("atom.acq_rel.gpu.exch.b64 %0, [%1], %2;" : "=l"(old) : "l"(&word), "l"(value) : "memory");
  return old;
}

FN u64& arrival_of(const Parameters& p, int item, int reader) {
  return prologue_arrivals(p)[reader * p.prologue_items + item];
}

FN void announce_item(const Parameters& p, int thread) {
  ROLLED for (int reader = thread; reader < gridDim.x; reader += kPrologueThreads) {
    u64& word = arrival_of(p, blockIdx.x, reader);
    if (exchange(word, arrived(word)) == abandoned(word)) clear_arrival(word);
  }
}

/// Returns whether the item arrived.
FN bool wait_for_item(const Parameters& p, int item) {
  u64& word = arrival_of(p, item, blockIdx.x);
  bool is_there = false;
  ROLLED for (int poll = 0; poll < Config::kProloguePolls && !is_there; ++poll) is_there = has_arrived(word);
  if (!is_there && exchange(word, abandoned(word)) != arrived(word)) return false;
  clear_arrival(word);
  return true;
}

/// All threads of the warps that multiply call this. When it returns, the whole prologue's results can be loaded.
FN void run_prologue(const Parameters& p, int thread) {
  // One item is sooner run by every block than waited for.
  ROLLED for (bool runs_all = p.prologue_items == 1;; runs_all = true) {
    const int end = runs_all ? p.prologue_items : min(int(blockIdx.x) + 1, p.prologue_items);
    ROLLED for (int item = runs_all ? 0 : blockIdx.x; item < end; ++item)
        run_rows(p, item, {thread, Config::kPrologueAt});
    fence_global_for_tma();
    all_of_threads<kPrologueThreads>(true);
    if (runs_all) return;
    if (blockIdx.x < p.prologue_items) announce_item(p, thread);
    if (all_of_threads<kPrologueThreads>(thread >= p.prologue_items || wait_for_item(p, thread))) break;
  }
  fence_global_for_tma();
}

}  // namespace kernel
