#pragma once

// Words of workspace by which one block tells another that it has got somewhere. No other data is likely to match all
// 64 bits of a message, and whoever reads one clears it, so the workspace never needs a kernel to clear it.

#include "targets/cuda/kernel/scalar.cuh"

/// What a word holds once its writer has arrived.
FN u64 arrived(const u64& word) { return reinterpret_cast<u64>(&word) * 0xA54C1E8F3B6D2097 ^ 0x7D31C9E6405FB82A; }

FN bool has_arrived(const u64& word) {
  u64 seen;
  asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(seen) : "l"(&word) : "memory");
  return seen == arrived(word);
}

FN void clear_arrival(u64& word) { word = ~arrived(word); }
