#pragma once

// The register tile for AMX: two tiles of A meet two of B, in four of totals.

#include "targets/cpu/kernel/amx.hpp"
#include "targets/cpu/kernel/lookahead.hpp"
#include "targets/cpu/kernel/operand.hpp"

static_assert(kLanes == 16 && kTileRows == 2 * kLanes && kTileColumns == 2 * kLanes);
constexpr int kTileVectors = kTileColumns / kLanes;
constexpr int kStepUnit = kLanes;
constexpr int kStepsPerPrefetch = kLanes;

/// Configures AMX's tiles for the length of one task, since other libraries on this thread configure them differently.
struct TileUnit {
  FN TileUnit() { configure_tiles(); }
  FN ~TileUnit() { release_tiles(); }
};

/// Each tile of A is contiguous, and they lie in the order of their use.
FN i64 place_in_a(i64 row, i64 vector, i64 /*pitch*/) { return (vector * kTileRows + row) * kLanes; }

/// Up to kTileRows packed rows of A. Those past the edge hold anything, and nothing reads their sums.
struct Strip {
  FN Strip(const Word* a, i64 /*pitch*/, i64 rows, i64 steps) : a(a), rows(rows), steps(steps) {}

  const Word* a;
  i64 rows, steps;
};

template <int kTile>
FN void begin_totals(const Sum* sums, i64 pitch, bool resume) {
  resume ? load_tile<kTile>(sums, pitch * sizeof(Sum)) : zero_tile<kTile>();
}

template <int kVectors>
static __attribute__((noinline)) void multiply(const Strip& strip, const Word* panel, Sum* sums, i64 pitch, bool resume,
                                               Prefetches prefetches) {
  constexpr int kUpperA = 4, kLowerA = 5, kLeftB = 6, kRightB = 7;
  constexpr bool kRight = kVectors == 2;
  const bool lower = strip.rows > kLanes;
  Sum* const lower_sums = sums + kLanes * pitch;
  begin_totals<0>(sums, pitch, resume);
  if (kRight) begin_totals<1>(sums + kLanes, pitch, resume);
  if (lower) begin_totals<2>(lower_sums, pitch, resume);
  if (lower && kRight) begin_totals<3>(lower_sums + kLanes, pitch, resume);
  const Word* a = strip.a;
  ROLLED for (i64 left = strip.steps; left > 0;
              left -= kLanes, a += kTileRows * kLanes, panel += kLanes * kTileColumns) {
    load_tile<kUpperA>(a, kLineBytes);
    stream_tile<kLeftB>(panel, kTileColumns * sizeof(Word));
    multiply_tiles<sizeof(Element), 0, kUpperA, kLeftB>();
    if (kRight) stream_tile<kRightB>(panel + kLanes, kTileColumns * sizeof(Word));
    if (kRight) multiply_tiles<sizeof(Element), 1, kUpperA, kRightB>();
    if (lower) {
      load_tile<kLowerA>(a + kLanes * kLanes, kLineBytes);
      multiply_tiles<sizeof(Element), 2, kLowerA, kLeftB>();
      if (kRight) multiply_tiles<sizeof(Element), 3, kLowerA, kRightB>();
    }
    // The processor does not rename tile registers, so a tile load cannot start early to hide a cache miss. B is
    // therefore prefetched into L1.
    UNROLL for (int step = 2 * kLanes; step < 3 * kLanes; ++step) {
      UNROLL for (int v = 0; v < kVectors; ++v) __builtin_prefetch(panel + step * kTileColumns + v * kLanes);
    }
    prefetches.issue();
  }
  store_tile<0>(sums, pitch * sizeof(Sum));
  if (kRight) store_tile<1>(sums + kLanes, pitch * sizeof(Sum));
  if (lower) store_tile<2>(lower_sums, pitch * sizeof(Sum));
  if (lower && kRight) store_tile<3>(lower_sums + kLanes, pitch * sizeof(Sum));
}
