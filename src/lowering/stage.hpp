#pragma once

#include "lowering/decoding/decoding.hpp"
#include "lowering/row_gather.hpp"

namespace postlude::lowering {

// A product stage's axes always have these numbers; one that the stage lacks has extent 1. The accumulator's columns
// are `kGroup` times `kColumn`, and a tile covers a range of each. The slot axes count the partial results along
// each of the three, and every later axis is a batch.
constexpr ir::Axis kRow = 0;
constexpr ir::Axis kGroup = 1;
constexpr ir::Axis kColumn = 2;
constexpr ir::Axis kRowSlot = 3;
constexpr ir::Axis kGroupSlot = 4;
constexpr ir::Axis kColumnSlot = 5;
constexpr ir::Axis kFirstBatch = 6;
/// Stands for K, which the epilogue's program does not have.
constexpr ir::Axis kAxisK = -1;

inline const ir::Axes kTileAxes = {kRow, kGroup, kColumn};

constexpr int kMaxParts = 4;

/// A matrix that a mainloop reads. Its buffer has the stage's `operand_dtype`, unless the target converts operands.
struct Operand {
  ir::BufferId buffer = 0;
  ir::Affine address{};  // of the first element along K
  Size k_stride = 0;
  /// For a padded operand, how many elements the buffer has along K, or along a's `kRow` or b's `kColumn`. The rest
  /// read as zero. Each number is at least 1 and less than the axis's extent, and all parts of b have the same.
  std::map<ir::Axis, Size> stored_extents{};
  /// If the mainloop decodes it, `buffer` holds its fields, and `address` counts lines. Either all parts of b are
  /// decoded or none is.
  SharedDecoding decoding{};
  /// If its rows are gathered, each one's offset is added to `address`. A b of several parts gathers all of them alike.
  SharedGather gather{};
  ir::Affine gathered_row{};  // which of the gather's rows a line of a is, unless it is gathered along K
};

/// In a product that is grouped along K, each matrix of sums has its own range of K, and is zero if that is empty.
struct KGroups {
  ir::BufferId ends;
  Size count;
  ir::Affine group;  // over the batch axes
};

/// A further stretch of K, with operands of its own. Neither they nor the stage's are padded, decoded or gathered.
struct Addend {
  Size k_extent;
  Operand a;
  std::vector<Operand> b;
  int accumulator = 0;  // that its products go into. The stage's own go into the first
};

/// A matrix product with its epilogue. At each point, the program sees a value of each part of each accumulator, and
/// numbers them in that order, the parts innermost.
struct ProductStage {
  ir::Program program;
  DType operand_dtype{};
  Size k_extent = 0;
  Operand a;
  std::vector<Operand> b;  // one for each part
  ir::Axes whole;          // the axes that one tile must hold whole, as a reduction over them is used at once
  Size first_column = 0;   // of the accumulator, that the stage reads
  Size last_column = 0;
  /// In a grouped product, where each group of rows ends. The only batch axis then counts the groups, and is not
  /// walked: a tile lies within one group, which gives its place along that axis.
  std::optional<ir::BufferId> ends{};
  std::optional<KGroups> k_groups{};  // its operands are never padded or decoded
  ir::IdSet panels{};                 // the positions, among b's matrices, of those that the stage reads
  /// If the mainloop scales its sums block by block: a and then b's parts, as they were decoded with those scales.
  std::vector<Operand> block_scales{};
  std::vector<Addend> addends{};  // in the order of their accumulators. None is deeper than `k_extent`

  /// The stage as it would be with just one addend's operands.
  ProductStage with_only(const Addend& addend) const {
    return {program, operand_dtype, addend.k_extent, addend.a, addend.b, whole};
  }
  Size extent(ir::Axis axis) const { return program.extents[axis]; }
  int parts() const { return length(b); }
  int accumulators() const { return addends.empty() ? 1 : addends.back().accumulator + 1; }
  /// Whether an addend is the first of an accumulator other than the stage's own.
  bool starts_accumulator(int addend) const {
    return addends[addend].accumulator != (addend > 0 ? addends[addend - 1].accumulator : 0);
  }
  /// Of one accumulator.
  Size column_count() const { return parts() * extent(kGroup) * extent(kColumn); }
  Size element_count() const { return accumulators() * batch_count() * extent(kRow) * column_count(); }
  /// How many groups of columns one tile must hold.
  Size least_groups() const { return whole.contains(kGroup) ? extent(kGroup) : 1; }
  int batch_rank() const { return length(program.extents) - kFirstBatch; }
  Size batch_count() const {
    return ends ? 1 : ir::element_count({program.extents.begin() + kFirstBatch, program.extents.end()});
  }
  /// The most tiles of `rows` that it can take to cover the rows, however they are grouped.
  Size row_tiles(const Size& rows) const {
    return min(extent(kRow), ceil_div(extent(kRow), rows) + (ends ? extent(kFirstBatch) : 0));
  }
};

/// What a loop stage goes on to do with the int32 keys that it computes, one for each point. A key is below
/// `key_count`, or is negative if its point is left out. Points are numbered in row-major order.
struct KeyIndex {
  Size key_count;
  /// If set, it gets the points' numbers, stably sorted by key.
  std::optional<ir::BufferId> order;
  /// For each key, the start and the end of its points in `order`. Without an order, its last point, or else -1.
  ir::BufferId by_key;
};

/// A kernel with no product. Its first `rank` axes, outermost first, are the points that it stores. The others belong
/// to reductions, each of which gives one value a point.
struct LoopStage {
  ir::Program program;
  int rank = 0;
  std::optional<KeyIndex> key_index{};  // if it is set, the buffer that the program stores to is only scratch memory

  Size point_count() const { return ir::element_count({program.extents.begin(), program.extents.begin() + rank}); }
  Size term_count(ir::ValueId id) const {
    Size count = 1;
    for (const ir::Axis axis : program[id].over) count *= program.extents[axis];
    return count;
  }
  /// Whether the data decides how many terms some reduction has.
  bool counts_terms() const {
    for (ir::ValueId id = 0; id < program.value_count(); ++id) {
      if (program[id].term_count()) return true;
    }
    return false;
  }
  /// Of any one reduction.
  Size most_terms() const {
    Size most = 1;
    for (ir::ValueId id = 0; id < program.value_count(); ++id) most = max(most, term_count(id));
    return most;
  }
};

/// What a target's tiles can hold, in columns of the accumulator, with all parts counted.
struct TileLimits {
  int64_t column_unit;  // each group of columns is padded to a multiple of this
  Size widest_span;
  Size cheapest_span;            // beyond this, a reduction that only feeds results is better finished by a later stage
  Size exchanged_span = 0;       // of a row that several tiles hold between them, in a stage with no groups
  int exchanged_batch_rank = 0;  // the most batch axes that such a stage may have
};

/// How many columns a tile needs in order to hold `stage.whole`.
inline Size held_span(const ProductStage& stage, int64_t column_unit) {
  const Size width = stage.whole.contains(kColumn) ? round_up(stage.extent(kColumn), column_unit) : column_unit;
  return stage.accumulators() * stage.parts() * width * stage.least_groups();
}

/// Thrown, and caught, within lowering: a value cannot be computed in the product's own kernel.
struct Unfusable {
  std::string reason;
};

}  // namespace postlude::lowering
