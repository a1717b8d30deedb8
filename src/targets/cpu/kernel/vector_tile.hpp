#pragma once

// The register tile for vector instructions: kTileRows broadcasts of A meet kTileVectors vectors of B at each step.

#include "targets/cpu/kernel/lookahead.hpp"
#include "targets/cpu/kernel/operand.hpp"

constexpr int kTileVectors = kTileColumns / kLanes;
constexpr int kStepUnit = 1;
constexpr int kStepsPerPrefetch = 4;

/// Vector instructions need no set-up, unlike AMX's tiles in matrix_tile.hpp.
struct TileUnit {};

/// Where a vector of steps lies in packed rows of A, each of `pitch` words.
FN i64 place_in_a(i64 row, i64 vector, i64 pitch) { return row * pitch + vector * kLanes; }

/// Up to kTileRows rows of A.
struct Strip {
  FN Strip(const Word* a, i64 pitch, i64 rows, i64 steps)
      : Strip([=](i64 r) ALWAYS_INLINE { return a + r * pitch; }, rows, steps) {}

  template <class AddressOf>
  FN Strip(AddressOf address_of, i64 rows, i64 steps) : steps(steps) {
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      row[r] = reinterpret_cast<const Word*>(address_of(least(r, rows - 1)));  // a ragged edge repeats its last row
      start[r] = cancelling_total<Total, Operand>(reinterpret_cast<const Element*>(row[r]), steps * kKPerWord);
    }
  }

  const Word* row[kTileRows];
  Total start[kTileRows];
  i64 steps;
};

template <int kVectors>
static __attribute__((noinline)) void multiply(const Strip& strip, const Word* panel, Sum* sums, i64 pitch, bool resume,
                                               Prefetches prefetches) {
  V<Total> total[kTileRows][kVectors];
  const Word* row[kTileRows];
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    row[r] = strip.row[r];
    UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = V<Total>(kBiasOfB != 0 ? strip.start[r] : 0);
  }
  const auto step = [&](i64 k) ALWAYS_INLINE {
    V<Word> b[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) b[v] = load_whole<Word>(panel + v * kLanes);
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      const V<Word> a(row[r][k]);
      UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = multiply_add(total[r][v], a, b[v]);
    }
    panel += kTileColumns;
  };
  const i64 steps = strip.steps;
  i64 k = 0;
  // Narrower tiles only run at an edge, and are left rolled for the sake of compile time.
  ROLLED for (; kVectors == kTileVectors && k + kStepsPerPrefetch <= steps; k += kStepsPerPrefetch) {
    prefetches.issue();
    UNROLL for (int i = 0; i < kStepsPerPrefetch; ++i) step(k + i);
  }
  ROLLED for (; k < steps; ++k) {
    if (k % kStepsPerPrefetch == 0) prefetches.issue();
    step(k);
  }
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Sum* const place = sums + r * pitch + v * kLanes;
      store_whole(place, resume ? cast<Sum>(total[r][v]) + load_whole<Sum>(place) : cast<Sum>(total[r][v]));
    }
  }
}
