#pragma once

// For few rows of A against a weight whose fields are neighbours along K. Each unit is decoded in registers and goes
// straight into dot products. The generator defines kTileRows and kTileColumns.

#include "targets/cpu/kernel/decoding/inline_scale.hpp"
#include "targets/cpu/kernel/decoding/rows_of_a.hpp"

// These columns' factors are computed together, and a register tile's rows of A stay in L1 for all of them.
constexpr int kColumnsAtOnce = kTileRows == 1 ? kTileColumns : 16;
constexpr i64 kKAtOnce = kMostPositions / kUnit * kUnit;
// Factors may be computed from bytes among the fields, so prefetches should also stay ahead of that.
constexpr int kBytesAhead = kHasInlineScale ? 4096 : 16384;
static_assert(kLanesAlongK && kColumnsAtOnce % kTileColumns == 0);

using ColumnFactors = FactorRows<kColumnsAtOnce>;

/// Some columns of a weight, over the positions [first, end) of K.
struct Columns {
  const Weight& weight;
  const ColumnFactors& factors;
  i64 first_column, stride, count;
  u64 first, end;
  i64 ahead;  // in bytes, from a field to the one that is prefetched with it
};

/// Adds each column's unit, which starts at `position` and lies `byte` bytes along it, to its totals. The columns take
/// turns, so that neighbouring instructions do not wait for each other.
template <int kRows>
FN void add_unit(V<f32> (&totals)[kTileColumns][kRows], const f32* const (&a)[kRows], i64 k,
                 const Row (&column)[kTileColumns], i64 byte, const f32* const (&factors)[kTileColumns], u64 position,
                 const Table& table) {
  constexpr bool kIsOneCell = kRun % kUnit == 0;
  // Scaling the unit's sums takes an instruction for each row, and scaling its elements one for each vector.
  constexpr bool kScalesSums = kIsOneCell && (kHasScale || kHasInlineScale) && !kHasBias && kRows < kUnitVectors;
  V<f32> sums[kTileColumns][kRows];
  for_each_vector_of_unit([&](auto index) ALWAYS_INLINE {
    constexpr int kVector = decltype(index)::value;
    V<f32> values[kTileColumns], scales[kTileColumns];
    UNROLL for (int c = 0; c < kTileColumns; ++c) {
      Factors own(factors[c], kIsOneCell ? position : position + kVector * kLanes);
      if constexpr (kHasInlineScale) own.scale = read_inline_scale(column[c].bytes + byte);
      values[c] = read_numbers<kVector>(column[c].bytes + byte, column[c].shift, table, own.offset);
      if (!kScalesSums) values[c] = own.apply(values[c]);
      scales[c] = own.scale;
    }
    UNROLL for (int i = 0; i < kRows; ++i) {
      const V<f32> x = load_whole<f32>(a[i] + k + kVector * kLanes);
      UNROLL for (int c = 0; c < kTileColumns; ++c) {
        if constexpr (kScalesSums) {
          sums[c][i] = kVector == 0 ? opaque(x * values[c]) : multiply_add(sums[c][i], x, values[c]);
          if (kVector == kUnitVectors - 1) totals[c][i] = multiply_add(totals[c][i], sums[c][i], scales[c]);
        } else {
          totals[c][i] = multiply_add(totals[c][i], x, values[c]);
        }
      }
    }
  });
}

/// Adds to the sums of `rows` rows, and of up to kTileColumns of the columns from `j`.
template <int kRows>
static NEVER_INLINE void dot_tile(const f32* first_row, i64 a_pitch, i64 rows, const Columns& b, i64 j, Sum* sums,
                                  i64 pitch) {
  const Table table(b.weight.table);
  const f32* a[kRows];
  UNROLL for (int i = 0; i < kRows; ++i) a[i] = first_row + least(i, rows - 1) * a_pitch;
  Row column[kTileColumns];
  const f32* factors[kTileColumns];
  V<f32> totals[kTileColumns][kRows];
  UNROLL for (int c = 0; c < kTileColumns; ++c) {
    const i64 own = least(j + c, b.count - 1);  // a ragged edge repeats its last column
    column[c] = Row(b.weight, b.first_column + own * b.stride);
    factors[c] = b.factors[own];
    UNROLL for (int i = 0; i < kRows; ++i) totals[c][i] = V<f32>(0);
  }
  u64 position = b.first;
  if constexpr (!kIsScattered) {
    const u64 whole_end = least(b.end, end_of_whole_units(b.weight));
    const i64 ahead = b.ahead;
    ROLLED for (i64 byte = position / kUnit * kUnitBytes; position < whole_end; position += kUnit, byte += kUnitBytes) {
      UNROLL for (int c = 0; c < kTileColumns; ++c) {
        UNROLL for (int line = 0; line < kUnitBytes; line += 64)
            __builtin_prefetch(column[c].bytes + byte + ahead + line);
      }
      add_unit(totals, a, position - b.first, column, byte, factors, position, table);
    }
  }
  f32 found[kTileColumns][kRows];
  UNROLL for (int c = 0; c < kTileColumns; ++c) {
    UNROLL for (int i = 0; i < kRows; ++i) found[c][i] = sum_of_lanes(totals[c][i]);
  }
  UNROLL for (int c = 0; c < kTileColumns; ++c) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      if (j + c < b.count && i < rows) sums[i * pitch + j + c] += found[c][i];
    }
  }
}

/// Adds what `dot_tile` leaves out, which is the units that are decoded one field at a time.
static NEVER_INLINE void add_remaining_units(const f32* a, i64 a_pitch, i64 rows, const Columns& b, Sum* sums,
                                             i64 pitch) {
  const u64 first = b.first > end_of_whole_units(b.weight) ? b.first : end_of_whole_units(b.weight);
  f32 values[kKAtOnce * kIsScattered + kUnit];
  for (i64 j = 0; j < b.count; ++j) {
    const Row column(b.weight, b.first_column + j * b.stride);
    i64 count = 0;
    for (; first + count < b.end; count += kUnit)
      decode_by_fields(b.weight, column, b.factors[j], first + count, values + count);
    for (i64 i = 0; i < rows; ++i) {
      V<f32> total(0);
      ROLLED for (i64 k = 0; k < count; k += kLanes) total =
          total + load_whole<f32>(a + i * a_pitch + (first - b.first) + k) * load_whole<f32>(values + k);
      sums[i * pitch + j] += sum_of_lanes(total);
    }
  }
}

FN void add_columns(const Task& task, const f32* a, const Columns& b, Sum* sums) {
  const i64 a_pitch = pitch_of_a(task);
  for (i64 i = 0; i < task.rows && !kIsScattered; i += kTileRows) {
    const i64 rows = least(kTileRows, task.rows - i);
    const auto tile = rows == 1   ? dot_tile<1>
                      : rows == 2 ? dot_tile < 2 < kTileRows ? 2 : kTileRows >
                                  : dot_tile<kTileRows>;
    for (i64 j = 0; j < b.count; j += kTileColumns)
      tile(a + i * a_pitch, a_pitch, rows, b, j, sums + i * task.pitch, task.pitch);
  }
  if (b.end > end_of_whole_units(b.weight)) add_remaining_units(a, a_pitch, task.rows, b, sums, task.pitch);
}

extern "C" void mainloop(const Task& any_task) {
  const DecodingTask& task = static_cast<const DecodingTask&>(any_task);
  const f32* const a = copy_rows_of_a(task);
  ColumnFactors& factors = scratch_of<ColumnFactors>(task);
  factors.forget();
  for (i64 i = 0; i < task.rows; ++i)
    __builtin_memset(task.sums + i * task.pitch, 0, task.parts * task.groups * task.width * sizeof(Sum));
  const i64 stride = task.b_column_stride;
  for (i64 span = 0; span < task.parts * task.groups; ++span) {
    const Weight& weight = task.weights[span / task.groups];
    const i64 first_column = weight.first_column + span % task.groups * task.b_group_stride;
    for (i64 k = 0; k < task.k_extent; k += kKAtOnce) {
      const u64 first = task.first_k + k, end = first + least(kKAtOnce, task.k_extent - k);
      const i64 tiles_ahead = pieces_in(kBytesAhead, kTileColumns * pieces_in((end - first) * kFieldBits, 8));
      const i64 ahead = pieces_in(tiles_ahead * kTileColumns * stride, kRowPeriod) * weight.row_period_bytes;
      for (i64 j = 0; j < task.columns; j += kColumnsAtOnce) {
        const Columns b{
            weight, factors, first_column + j * stride, stride, least(kColumnsAtOnce, task.columns - j), first,
            end,    ahead};
        factors.cover(task, weight, b.first_column, stride, b.count, first, end);
        add_columns(task, a + k, b, task.sums + span * task.width + j);
      }
    }
  }
  finish(task, a);
}
