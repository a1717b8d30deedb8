#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// A load of a block's header, which is in the stage with the block's fields. These are all in bytes.
struct StagedLoad {
  int offset;
  int k_stride;       // between blocks
  int column_stride;  // the same
  int group_stride;
  int first_column;  // the tile's columns are these of the operand, from the first in the stage
  int column_step;
};

/// Where a warp keeps one factor, such as a scale, for its own lines and a stretch of K. Its lanes share the work of
/// computing the entries, and each then reads those that it needs (kernel/decoder/factor_table.cuh).
struct FactorTable {
  enum class Form : std::uint8_t {
    Float,
    Narrow,  // in the product's dtype
    Split,   // the same, and in a second table what rounding to that lost
  };

  lowering::Factor factor{};
  Form form{};
  int lines = 0;     // of entries
  int line_run = 0;  // of the warp's lines, that share an entry
  int ks = 0;        // entries in a line
  int k_run = 0;
  bool k_first = false;  // neighbouring lanes take neighbours along K, since those are nearer in memory
  double addend = 0;     // an entry is `(factor + addend) * multiplier`
  double multiplier = 1;
  int offset = 0;  // within the warp's tables
  std::map<ir::ValueId, StagedLoad> staged_loads{};

  int entry_bytes() const { return form == Form::Float ? 4 : 2; }
  int pitch() const { return (ks * entry_bytes() + 3) / 4 * 4; }
  int table_bytes() const { return (lines * pitch() + 15) / 16 * 16; }
  int bytes() const { return (form == Form::Split ? 2 : 1) * table_bytes(); }
  int entries_per_lane() const { return (lines * ks + 31) / 32; }
  bool varies_along_k() const { return factor.k_run < lowering::Factor::kEndless; }
};

/// A warp's `count` lines are `step` apart, and the first is less than `step` past a multiple of `alignment`.
struct WarpLines {
  int count;
  int step;
  int64_t alignment;
};

/// For each `depth` of K. Empty if there would be too many entries.
std::optional<FactorTable> plan_factor_table(const lowering::Decoding& decoding, const lowering::Factor& factor,
                                             FactorTable::Form form, const WarpLines& lines, int depth);

/// The values of a program that one of them needs, and that one, in order.
std::set<ir::ValueId> cone_of(const ir::Program& program, ir::ValueId root);

}  // namespace postlude::codegen::cuda
