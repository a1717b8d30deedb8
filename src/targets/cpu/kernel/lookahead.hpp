#pragma once

// What the next steps will need from memory, as a list of cache lines. Register tiles fetch a few at a time while
// they multiply, since a burst would stall them and the hardware's prefetcher does not follow short rows.

#include "targets/cpu/kernel/gather.hpp"

constexpr int kLineBytes = 64;

/// A register tile's share of the list.
struct Prefetches {
  const u64* next;
  const u64* end;
  i64 burst;

  FN void issue() {
    if (next >= end) return;
    const u64* const due = next + burst;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(*next), 0, 2);
    } while (++next < due && next < end);
  }
};

class Lookahead {
 public:
  FN void clear() { count_ = taken_ = 0; }

  /// Adds `runs` runs of `bytes`, `stride` bytes apart, or as many as there is room for. Each is moved by its own
  /// one of `gathered`, if that is a table of gather.hpp.
  __attribute__((noinline)) void add(const void* origin, i64 stride, i64 runs, i64 bytes,
                                     const i64* gathered = nullptr) {
    typedef u64 Addresses __attribute__((vector_size(kAtOnce * 8), aligned(8), may_alias));
    Addresses offsets;
    UNROLL for (int i = 0; i < kAtOnce; ++i) offsets[i] = i * kLineBytes;
    i64 count = count_;
    for (i64 run = 0; run < runs; ++run) {
      if (gathered != nullptr && gathered[run] == kMaskedRow) continue;
      const u64 first = reinterpret_cast<u64>(origin) + run * stride + (gathered != nullptr ? gathered[run] : 0);
      const i64 lines = least((first % kLineBytes + bytes + kLineBytes - 1) / kLineBytes, kCapacity - count);
      ROLLED for (i64 i = 0; i < lines; i += kAtOnce) * reinterpret_cast<Addresses*>(lines_ + count + i) =
          offsets + (first + i * kLineBytes);
      count += lines;
    }
    count_ = count;
  }

  /// Shares the list out among `tiles` register tiles, each of which calls `issue` `turns` times.
  FN void share(i64 tiles, i64 turns) {
    share_ = pieces_in(count_, tiles);
    burst_ = turns > 0 ? pieces_in(share_, turns) : 0;
  }

  FN Prefetches take() {
    const i64 first = taken_;
    taken_ = least(first + share_, count_);
    return {lines_ + first, lines_ + taken_, burst_};
  }

 private:
  static constexpr int kCapacity = 2048;  // more would push the packed block out of L2
  static constexpr int kAtOnce = kLanes * sizeof(Real) / 8;

  u64 lines_[kCapacity + kAtOnce];
  i64 count_, taken_, share_, burst_;
};
