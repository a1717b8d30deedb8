#pragma once

// A thread packs a block of B into its L2 cache and streams A past it, kTileRows rows at a time. Each strip of sums
// lands in L1, where the epilogue finds it. The generator defines kTileRows, kTileVectors, kPackA and kPackB.

#include "backends/cpu/kernel/pack.hpp"
#include "backends/cpu/kernel/task.hpp"

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kLineElements = 64 / sizeof(Real);

struct Strip {
  const Real* a;
  i64 row_stride;
  i64 rows;
  i64 depth;
};

/// One register tile. Each step prefetches a little more from `ahead`.
static __attribute__((noinline)) void multiply(const Strip& strip, const Real* panel, Sum* sums, i64 pitch, bool resume,
                                               const char* ahead, i64 ahead_step) {
  V<Real> total[kTileRows][kTileVectors];
  const Real* row[kTileRows];
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    row[r] = strip.a + least(r, strip.rows - 1) * strip.row_stride;  // a ragged edge repeats its last row
    UNROLL for (int v = 0; v < kTileVectors; ++v) total[r][v] = V<Real>(0);
  }
  const i64 depth = strip.depth;
  // Unrolled, this loop has g++ copy accumulators about.
  ROLLED for (i64 k = 0; k < depth; ++k, panel += kTileColumns, ahead += ahead_step) {
    V<Real> b[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) b[v] = load<Real>(panel + v * kLanes);
    UNROLL for (int j = 0; j < kTileColumns; j += kLineElements) __builtin_prefetch(panel + 8 * kTileColumns + j);
    __builtin_prefetch(ahead, 0, 2);
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) total[r][v] = total[r][v] + V<Real>(row[r][k]) * b[v];
    }
  }
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      Sum* const place = sums + r * pitch + v * kLanes;
      store<Sum>(place, 1, kLanes, resume ? cast<Sum>(total[r][v]) + load<Sum>(place) : cast<Sum>(total[r][v]));
    }
  }
}

/// Packs the tile's columns [first, first + count) as panels of [depth][kTileColumns].
static void pack_b(const Task& task, i64 first, i64 count, i64 k0, i64 depth) {
  // Where columns are neighbours in memory, a few rows are finished at a time so that each cache line is read once.
  const i64 run = kPackB == Packing::rows ? 16 : depth;
  for (i64 k = 0; k < depth; k += run) {
    for (i64 j = 0; j < count; j += kLanes) {
      const i64 span = (first + j) / task.width;
      const i64 column = (first + j) % task.width;
      const bool inside = span < task.parts * task.groups;
      const Element* const source = static_cast<const Element*>(task.b[inside ? span / task.groups : 0]) +
                                    span % task.groups * task.b_group_stride + column * task.b_column_stride +
                                    (k0 + k) * task.b_depth_stride;
      pack<kPackB>(task.packed_b + (j / kTileColumns * depth + k) * kTileColumns + j % kTileColumns, kTileColumns,
                   source, task.b_depth_stride, task.b_column_stride, least(run, depth - k),
                   inside ? least(kLanes, task.columns - column) : 0);
    }
  }
}

static Strip strip_of_a(const Task& task, i64 first_row, i64 k0, i64 depth) {
  const Element* const a =
      static_cast<const Element*>(task.a) + first_row * task.a_row_stride + k0 * task.a_depth_stride;
  const i64 rows = least(kTileRows, task.rows - first_row);
  if constexpr (kPackA == Packing::in_place) return {reinterpret_cast<const Real*>(a), task.a_row_stride, rows, depth};
  const i64 pitch = rounded_up(depth, kLanes);
  const i64 whole = depth / kLanes;
  const i64 step = kLanes * task.a_depth_stride;
  for (i64 r = 0; r < rows; ++r) {
    Real* const packed = task.packed_a + r * pitch;
    pack<kPackA>(packed, kLanes, a + r * task.a_row_stride, step, task.a_depth_stride, whole, kLanes);
    pack<kPackA>(packed + whole * kLanes, kLanes, a + r * task.a_row_stride + whole * step, step, task.a_depth_stride,
                 pitch / kLanes - whole, depth % kLanes);
  }
  return {task.packed_a, pitch, rows, depth};
}

extern "C" void mainloop(const Task& task) {
  const i64 columns = rounded_up(task.parts * task.groups * task.width, kTileColumns);
  const bool one_block = task.pitch <= task.block_columns && task.depth <= task.block_depth;
  PackedBlock& held = *task.last_packed;
  const bool already_packed =
      one_block && held.origin == task.b[0] && held.groups == task.groups && held.columns == task.columns;
  held = {task.b[0], task.groups, task.columns};
  for (i64 j0 = 0; j0 < columns; j0 += task.block_columns) {
    const i64 count = least(task.block_columns, columns - j0);
    for (i64 k0 = 0; k0 < task.depth; k0 += task.block_depth) {
      const i64 depth = least(task.block_depth, task.depth - k0);
      if (!already_packed) pack_b(task, j0, count, k0, depth);
      const bool last = j0 + count == columns && k0 + depth == task.depth;
      for (i64 i = 0; i < task.rows; i += kTileRows) {
        const Strip strip = strip_of_a(task, i, k0, depth);
        Sum* const sums = task.sums + (one_block && !task.whole_panel ? 0 : i * task.pitch);
        const Element* const next =
            static_cast<const Element*>(task.a) + (i + kTileRows) * task.a_row_stride + k0 * task.a_depth_stride;
        // The next strip's rows are shared out among this strip's register tiles, to prefetch.
        for (i64 j = 0, r = 0; j < count; j += kTileColumns, ++r) {
          multiply(strip, task.packed_b + j * depth, sums + j0 + j, task.pitch, k0 > 0,
                   reinterpret_cast<const char*>(next + least(r, kTileRows - 1) * task.a_row_stride),
                   r < kTileRows ? sizeof(Element) : 0);
        }
        if (last && !task.whole_panel) task.epilogue(task, i, strip.rows, sums);
      }
    }
  }
  if (task.whole_panel) task.epilogue(task, 0, task.rows, task.sums);
}
