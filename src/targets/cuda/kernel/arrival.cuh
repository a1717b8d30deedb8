#pragma once

// Flags in workspace, by which one block tells another that its results are ready. A flag is set by writing a 64-bit
// hash of its address, which leftover data is most unlikely to match, and its reader clears it. So no kernel has to
// initialise the workspace.

#include "targets/cuda/kernel/scalar.cuh"

/// What a word holds once its writer has arrived.
FN u64 arrived(const u64& word) { return reinterpret_cast<u64>(&word) * 0xA54C1E8F3B6D2097 ^ 0x7D31C9E6405FB82A; }

FN bool has_arrived(const u64& word) {
  u64 seen;
  asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(seen) : "l"(&word) : "memory");
  return seen == arrived(word);
}

FN void clear_arrival(u64& word) { word = ~arrived(word); }
