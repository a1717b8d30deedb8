#pragma once

// A block selects the first k of a line. It collects the candidates that precede the k-th that it knows of, and sorts
// them whenever its buffer may be too full for the next batch.

#include "targets/cuda/kernel/ptx/common.cuh"

#include "codegen/kernel/ranking.hpp"

template <class Order, int kBatch, class T = typename Order::Value>
struct Selector {
  T* values;
  i32* positions;
  int capacity;  // enough for all of the candidates, or k and a batch from each thread

  /// `memory` has `capacity` values and as many positions.
  FN Selector(void* memory, int capacity)
      : values(static_cast<T*>(memory)), positions(reinterpret_cast<i32*>(values + capacity)), capacity(capacity) {}

  FN Entry<T> at(u32 i) const { return {values[i], positions[i]}; }
  FN void put(u32 i, Entry<T> entry) const { values[i] = entry.value, positions[i] = entry.position; }

  /// One step of the network below, between lanes.
  FN static void exchange(Entry<T>& own, int mask, int distance) {
    const Entry<T> other{__shfl_xor_sync(~0U, own.value, mask), __shfl_xor_sync(~0U, own.position, mask)};
    if (Order::precedes(other, own) == ((lane() & distance) == 0)) own = other;
  }

  /// Runs `steps` on each 32 entries, in a warp's registers.
  template <class Steps>
  FN void within_warps(u32 count, Steps steps) const {
    ROLLED for (u32 i = threadIdx.x; i - lane() < count; i += blockDim.x) {
      Entry<T> own = i < count ? at(i) : Entry<T>{Order::last(), kNoPosition};
      steps(own);
      if (i < count) put(i, own);
    }
    __syncthreads();
  }

  /// A bitonic network whose comparisons all point the same way, so those that reach past `count` can be left out. To
  /// merge two runs, the first step compares one with the other's mirror image.
  FN void sort(u32 count) const {
    within_warps(count, [](Entry<T>& own) {
      UNROLL for (int run = 1; run < 32; run *= 2) {
        exchange(own, 2 * run - 1, run);
        UNROLL for (int distance = run / 2; distance > 0; distance /= 2) exchange(own, distance, distance);
      }
    });
    ROLLED for (u32 run = 32; run < count; run *= 2) {
      ROLLED for (u32 distance = run; distance >= 32; distance /= 2) {
        ROLLED for (u32 pair = threadIdx.x, low; (low = 2 * pair - (pair & (distance - 1))) < count;
                    pair += blockDim.x) {
          const u32 high = low ^ (distance == run ? 2 * run - 1 : distance);
          if (high >= count) continue;
          const Entry<T> x = at(low), y = at(high);
          if (Order::precedes(y, x)) put(low, y), put(high, x);
        }
        __syncthreads();
      }
      within_warps(count, [](Entry<T>& own) {
        UNROLL for (int distance = 16; distance > 0; distance /= 2) exchange(own, distance, distance);
      });
    }
  }

  /// Leaves the first `k` at the start of the buffer. The whole block must call it, with a word of shared memory.
  template <class Candidate>
  FN void select(int candidates, int k, int& count, Candidate candidate) const {
    const int batch = kBatch * blockDim.x;
    Entry<T> bound{Order::last(), kNoPosition};
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    ROLLED for (int first = 0; first < candidates; first += batch) {
      Entry<T> entries[kBatch];
      const auto number = [&](int j) { return int(first + j * blockDim.x + threadIdx.x); };
      UNROLL for (int j = 0; j < kBatch; ++j) entries[j] = candidate(min(number(j), candidates - 1));
      __syncthreads();
      UNROLL for (int j = 0; j < kBatch; ++j) {
        if (number(j) < candidates && entries[j].position != kNoPosition && Order::precedes(entries[j], bound))
          put(atomicAdd(&count, 1), entries[j]);
      }
      __syncthreads();
      const int collected = count, rest = candidates - first - batch;
      if (rest > 0 && collected + min(rest, batch) <= capacity) continue;
      sort(collected);
      if (rest <= 0) break;
      bound = at(k - 1);
      if (threadIdx.x == 0) count = k;
    }
  }
};
