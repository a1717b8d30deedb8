#pragma once

// The mainloops that decode in registers read A from a copy: as float32, padded with zeros to whole units, and with K
// in the order that the weight's fields come out in. A thread keeps its copy from one task to the next.

#include "targets/cpu/kernel/decoding/fields.hpp"
#include "targets/cpu/kernel/operand.hpp"

constexpr int kUnitOfK = kLanesAlongK ? kUnit : kLanes;

constexpr bool is_in_order() {
  for (int i = 0; i < kUnit; ++i) {
    if (kOrder[i] != i) return false;
  }
  return true;
}

/// The extra vector spreads the rows over the cache's sets. Its last lane says whether the row is shrunk.
FN i64 pitch_of_a(const Task& task) { return rounded_up(task.k_extent, kUnitOfK) + kLanes; }

// A group's sum could overflow before its scale is applied. So a row that comes within this factor of overflowing is
// divided by it.
constexpr f32 kShrinkage = 0x1p28F;

/// `magnified` is the sum of the row times kShrinkage.
FN void shrink_if_huge(f32* row, i64 pitch, V<f32> magnified) {
  const bool is_huge = !__builtin_isfinite(sum_of_lanes(magnified));
  row[pitch - 1] = is_huge;
  ROLLED for (i64 k = 0; is_huge && k < pitch - kLanes; ++k) row[k] /= kShrinkage;
}

/// Scales back the sums of the rows that were shrunk, and runs the epilogue.
FN void finish(const Task& task, const f32* a) {
  for (i64 i = 0; i < task.rows; ++i) {
    if (a[(i + 1) * pitch_of_a(task) - 1] == 0) continue;
    ROLLED for (i64 j = 0; j < task.parts * task.groups * task.width; ++j) task.sums[i * task.pitch + j] *= kShrinkage;
  }
  task.epilogue(task, 0, task.rows, task.sums);
}

static const f32* copy_rows_of_a(const DecodingTask& task) {
  f32* const copy = static_cast<f32*>(task.packed_a);
  // An A that is gathered has one address for all of its rows, or all along K, and is never padded.
  const PackedBlock wanted =
      kGatherA == Gather::none ? PackedBlock{task.a, {task.rows, task.k_extent, task.a_stored_rows, task.a_stored_k}}
                               : PackedBlock{task.a, {task.rows, task.k_extent, task.first_gathered_row, task.first_k}};
  if (__builtin_memcmp(task.last_packed, &wanted, sizeof wanted) == 0) return copy;
  *task.last_packed = wanted;
  const BoxOfA a = box_of_a(task);
  for (i64 row = 0; row < task.rows; ++row) {
    const i64 stored_k = row < task.a_stored_rows ? task.a_stored_k : 0;
    V<f32> magnified(0);
    for (i64 first = 0; first < task.k_extent; first += kUnitOfK) {
      f32* const place = copy + row * pitch_of_a(task) + first;
      f32 unit[kUnitOfK];
      ROLLED for (int i = 0; i < kUnitOfK; i += kLanes) {
        const int count = clamped(stored_k - first - i, kLanes);
        const V<f32> x = count > 0 ? read_line(a, row, first + i, count) : V<f32>(0);
        store_whole((is_in_order() ? place : unit) + i, x);
        magnified = magnified + x * V<f32>(kShrinkage);
      }
      if constexpr (!is_in_order()) {
        ROLLED for (int i = 0; i < kUnit; ++i) place[i] = unit[kOrder[i]];
      }
    }
    shrink_if_huge(copy + row * pitch_of_a(task), pitch_of_a(task), magnified);
  }
  return copy;
}
