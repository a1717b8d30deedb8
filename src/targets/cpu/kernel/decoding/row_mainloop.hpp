#pragma once

// For few rows of A against a weight whose fields are neighbours along its columns. Each row of totals gains multiples
// of the weight's rows, which are decoded in registers. Totals are kept for whole units of the weight, and the tile's
// columns are then picked from among them. The generator defines kTileRows, the most rows that a task has, and kSteps,
// how many rows of the weight are taken at a time.

#include "targets/cpu/kernel/decoding/rows_of_a.hpp"

constexpr i64 kTotalsPitch = kMostPositions + 2 * kUnit + kLanes;
constexpr i64 kKAtOnce = 1024;  // totals start afresh this often, which keeps their rounding error small
static_assert(!kLanesAlongK && !kIsScattered && kKAtOnce % kSteps == 0);

struct RowScratch {
  FactorRows<kSteps> factors;
  alignas(64) f32 totals[kTileRows][kTotalsPitch];
};

/// Adds the products of the kCount rows of the weight from `k`, over its whole units in [first, end).
template <int kCount, bool kIsOneRow>
static NEVER_INLINE void add_rows(const f32* a, i64 a_pitch, i64 rows, const Weight& weight, RowScratch& scratch, u64 k,
                                  u64 first, u64 end) {
  constexpr bool kKnowsShifts = kCount % kRowPeriod == 0;
  constexpr bool kIsOneCell = kRowRun % kCount == 0;
  constexpr bool kScalesSums = kIsOneCell && !kHasBias;
  // Each prefetch goes to the next of the weight's coming rows in turn, often enough to reach each of their lines.
  constexpr int kPeriods = (kCount + kRowPeriod - 1) / kRowPeriod;
  constexpr int kPrefetches = (kPeriods * kUnitBytes + 63) / 64;
  const Table table(weight.table);
  Row row[kCount];
  const f32* factors[kCount];
  f32 x[kIsOneRow ? 1 : kTileRows][kCount];
  UNROLL for (int step = 0; step < kCount; ++step) {
    row[step] =
        kKnowsShifts ? Row(weight, k / kRowPeriod + step / kRowPeriod, step % kRowPeriod) : Row(weight, k + step);
    factors[step] = scratch.factors[kIsOneCell ? 0 : step];
  }
  if (kIsOneRow) rows = 1;
  for (i64 i = 0; i < rows; ++i) {
    UNROLL for (int step = 0; step < kCount; ++step) x[i][step] = a[i * a_pitch + step];
  }
  const i64 period_bytes = weight.row_period_bytes;
  const u8* const coming = row[0].bytes + 2 * kPeriods * period_bytes;
  f32* totals = scratch.totals[0];
  ROLLED for (u64 unit = first / kUnit; unit * kUnit < end; ++unit, totals += kUnit) {
    UNROLL for (int i = 0; i < kPrefetches; ++i) __builtin_prefetch(
        coming + (unit * kPrefetches + i) % kPeriods * period_bytes + unit * kUnitBytes + i / kPeriods * 64, 0, 2);
    const auto factors_of = [&](int vector, int step)
                                ALWAYS_INLINE { return Factors(factors[step], unit * kUnit + vector * kLanes); };
    const auto read = [&](auto index, int step) ALWAYS_INLINE {
      constexpr int kVector = decltype(index)::value;
      const Factors own = factors_of(kVector, step);
      const V<f32> numbers =
          read_numbers<kVector, kKnowsShifts>(row[step].bytes + unit * kUnitBytes, row[step].shift, table, own.offset);
      return kScalesSums ? numbers : own.apply(numbers);
    };
    const auto add = [&](i64 i, int vector, V<f32> sum, V<f32> scale) ALWAYS_INLINE {
      f32* const place = totals + i * kTotalsPitch + vector * kLanes;
      store_whole(place, load_whole<f32>(place) + (kScalesSums ? sum * scale : sum));
    };
    if constexpr (kIsOneRow) {
      // The unit's vectors take turns, so that neighbouring instructions do not wait for each other.
      V<f32> sums[kUnitVectors];
      UNROLL for (int step = 0; step < kCount; ++step) {
        const V<f32> factor(x[0][step]);
        for_each_vector_of_unit([&](auto index) ALWAYS_INLINE {
          V<f32>& sum = sums[index.value];
          sum = step == 0 ? opaque(factor * read(index, step)) : multiply_add(sum, factor, read(index, step));
        });
      }
      UNROLL for (int vector = 0; vector < kUnitVectors; ++vector)
          add(0, vector, sums[vector], factors_of(vector, 0).scale);
    } else {
      for_each_vector_of_unit([&](auto index) ALWAYS_INLINE {
        const V<f32> scale = factors_of(index.value, 0).scale;
        V<f32> values[kCount];
        UNROLL for (int step = 0; step < kCount; ++step) values[step] = read(index, step);
        ROLLED for (i64 i = 0; i < rows; ++i) {
          V<f32> sum = V<f32>(x[i][0]) * values[0];
          UNROLL for (int step = 1; step < kCount; ++step) sum = sum + V<f32>(x[i][step]) * values[step];
          add(i, index.value, sum, scale);
        }
      });
    }
  }
}

/// The same for the unit at `position`, which the weight's last column cuts short.
static NEVER_INLINE void add_last_unit(const f32* a, i64 a_pitch, i64 rows, const Weight& weight, RowScratch& scratch,
                                       u64 k, i64 steps, u64 first, u64 position) {
  for (i64 step = 0; step < steps; ++step) {
    f32 values[kUnit];
    decode_by_fields(weight, Row(weight, k + step), scratch.factors[step], position, values);
    for (i64 i = 0; i < rows; ++i) {
      f32* const totals = scratch.totals[i] + (position - first);
      ROLLED for (int j = 0; j < kUnit; j += kLanes) store_whole(
          totals + j, load_whole<f32>(totals + j) + V<f32>(a[i * a_pitch + step]) * load_whole<f32>(values + j));
    }
  }
}

/// Fills the sums of `count` of the tile's columns, the first of which is the weight's `column`.
static void multiply_columns(const DecodingTask& task, const f32* a, const Weight& weight, i64 column, i64 count,
                             Sum* sums) {
  RowScratch& scratch = scratch_of<RowScratch>(task);
  const i64 stride = task.b_column_stride, a_pitch = pitch_of_a(task), rows = task.rows;
  const u64 first = column / kUnit * kUnit, end = column + (count - 1) * stride + 1;
  const u64 whole_end = least(end, end_of_whole_units(weight));
  for (i64 k0 = 0; k0 < task.k_extent; k0 += kKAtOnce) {
    for (i64 i = 0; i < rows; ++i) __builtin_memset(scratch.totals[i], 0, rounded_up(end - first, kUnit) * sizeof(f32));
    const i64 k_end = least(k0 + kKAtOnce, task.k_extent);
    for (i64 k = k0, steps; k < k_end; k += steps) {
      steps = k + kSteps <= k_end ? kSteps : 1;
      const auto add = steps == 1 ? add_rows<1, false> : rows == 1 ? add_rows<kSteps, true> : add_rows<kSteps, false>;
      scratch.factors.cover(task, weight, task.first_k + k, 1, steps, first, end);
      add(a + k, a_pitch, rows, weight, scratch, task.first_k + k, first, whole_end);
      if (whole_end < end)
        add_last_unit(a + k, a_pitch, rows, weight, scratch, task.first_k + k, steps, first, whole_end);
    }
    for (i64 i = 0; i < rows; ++i) {
      ROLLED for (i64 j = 0; j < count; j += kLanes) {
        const V<f32> total =
            load<f32>(scratch.totals[i] + (column - first) + j * stride, stride, least(kLanes, count - j));
        Sum* const place = sums + i * task.pitch + j;
        store_whole(place, k0 == 0 ? total : load_whole<Sum>(place) + total);
      }
    }
  }
}

extern "C" void mainloop(const Task& any_task) {
  const DecodingTask& task = static_cast<const DecodingTask&>(any_task);
  const f32* const a = copy_rows_of_a(task);
  scratch_of<RowScratch>(task).factors.forget();
  const i64 stride = task.b_column_stride;
  const i64 at_once = kMostPositions / (stride > 1 ? stride : 1) / kLanes * kLanes;
  for (i64 span = 0; span < task.parts * task.groups; ++span) {
    const Weight& weight = task.weights[span / task.groups];
    const i64 column = weight.first_column + span % task.groups * task.b_group_stride;
    for (i64 j = 0; j < task.columns; j += at_once)
      multiply_columns(task, a, weight, column + j * stride, least(at_once, task.columns - j),
                       task.sums + span * task.width + j);
  }
  finish(task, a);
}
