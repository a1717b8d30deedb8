#pragma once

// Packs a block of B that is decoded. A few rows of the weight at a time are decoded into L1, and the copy intrinsics
// take them from there. They round to Operand, and form the words that the instruction takes.

#include "targets/cpu/kernel/block.hpp"
#include "targets/cpu/kernel/decoding/fields.hpp"

constexpr int kStagedRows = kLanesAlongK ? kLanes : 16;
constexpr int kStagedPositions = 256;
constexpr int kStagedPitch = (kStagedPositions + 2 * kUnit) / 32 * 32 + 48;  // an odd number of cache lines
static_assert(kMostColumnStride * kLanes <= kStagedPositions && kStagedPositions % kKPerVector == 0);

struct Staging {
  FactorRows<kStagedRows> factors;
  alignas(64) f32 values[kStagedRows][kStagedPitch];
};

/// Decodes the positions [first, end) of some rows, `step` apart, and returns the place of the first. Their factors
/// must be covered. The same positions of the rows that come next are prefetched.
static NEVER_INLINE const f32* stage_rows(Staging& staging, const Weight& weight, i64 first_row, i64 step, i64 rows,
                                          u64 first, u64 end) {
  const Table table(weight.table);
  const u64 first_unit = first / kUnit * kUnit, whole_end = least(end, end_of_whole_units(weight));
  const i64 ahead = pieces_in(kStagedRows * step, kRowPeriod) * weight.row_period_bytes;
  for (i64 i = 0; i < rows; ++i) {
    const Row row(weight, first_row + i * step);
    const f32* const factors = staging.factors[i];
    f32* values = staging.values[i];
    u64 position = first_unit;
    if constexpr (!kIsScattered) {
      const u8* unit = row.bytes + position / kUnit * kUnitBytes;
      ROLLED for (; position < whole_end; position += kUnit, unit += kUnitBytes, values += kUnit) {
        __builtin_prefetch(unit + ahead, 0, 2);
        for_each_vector_of_unit([&](auto index) ALWAYS_INLINE {
          constexpr int kVector = decltype(index)::value;
          const Factors own(factors, position + kVector * kLanes);
          store_whole(values + kVector * kLanes, own.apply(read_numbers<kVector>(unit, row.shift, table, own.offset)));
        });
      }
    }
    for (; position < end; position += kUnit, values += kUnit) decode_by_fields(weight, row, factors, position, values);
  }
  return staging.values[0] + (first - first_unit);
}

/// Packs `count` of the weight's columns from `column`, as the block's from `j`.
FN void pack_weight(const DecodingTask& task, const Weight& weight, const Block& block, Word* packed, i64 j, i64 column,
                    i64 count) {
  Staging& staging = scratch_of<Staging>(task);
  const i64 stride = task.b_column_stride, k0 = task.first_k + block.k0;
  const i64 columns_at_once = kLanesAlongK ? kLanes : kStagedPositions / (stride > 1 ? stride : 1) / kLanes * kLanes;
  constexpr i64 kKAtOnce = kLanesAlongK ? kStagedPositions : kStagedRows;
  for (i64 done = 0; done < count; done += columns_at_once) {
    const i64 first = column + done * stride, columns = least(columns_at_once, count - done);
    if (kLanesAlongK)
      staging.factors.cover(task, weight, first, stride, columns, k0 / kUnit * kUnit, k0 + block.k_extent);
    for (i64 k = 0; k < block.k_extent; k += kKAtOnce) {
      const i64 k_extent = least(kKAtOnce, block.k_extent - k), steps = pieces_in(k_extent, kKPerWord);
      if constexpr (kLanesAlongK) {
        const f32* const values = stage_rows(staging, weight, first, stride, columns, k0 + k, k0 + k + k_extent);
        pack_columns<kPackB>(packed + block.place(j + done, k / kKPerWord), kTileColumns, steps,
                             Box<SourceB>{values, kStagedPitch, 1, columns, k_extent});
      } else {
        const i64 end = first + (columns - 1) * stride + 1;
        staging.factors.cover(task, weight, k0 + k, 1, k_extent, first / kUnit * kUnit, end);
        const f32* const values = stage_rows(staging, weight, k0 + k, 1, k_extent, first, end);
        for (i64 c = 0; c < columns; c += kLanes) {
          pack_columns<kPackB>(
              packed + block.place(j + done + c, k / kKPerWord), kTileColumns, steps,
              Box<SourceB>{values + c * stride, stride, kStagedPitch, least(kLanes, columns - c), k_extent});
        }
      }
    }
  }
}

static void pack_b(const Task& any_task, const Block& block, Word* packed) {
  const DecodingTask& task = static_cast<const DecodingTask&>(any_task);
  scratch_of<Staging>(task).factors.forget();
  for (i64 j = 0; j < block.count;) {
    const i64 span = (block.first + j) / task.width, column = (block.first + j) % task.width;
    const Weight& weight = task.weights[span / task.groups];
    pack_weight(task, weight, block, packed, j,
                weight.first_column + span % task.groups * task.b_group_stride + column * task.b_column_stride,
                least(block.count - j, task.columns - column));
    j += task.width - column;
  }
  pack_zero_steps(block, packed, pieces_in(block.k_extent, kKPerWord));
}

/// Tiles can have the same fields and differ in their factors, so the tile's place identifies it.
FN PackedBlock identity_of_b(const Task& any_task) {
  const DecodingTask& task = static_cast<const DecodingTask&>(any_task);
  const Weight& weight = task.weights[0];
  return {weight.fields, {task.groups, task.columns, task.first_k, weight.matrix, weight.first_column}};
}
