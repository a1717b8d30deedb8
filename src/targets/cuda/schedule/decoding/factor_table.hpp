#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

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
  bool k_first = false;      // neighbouring lanes take neighbours along K, since those are nearer in memory
  bool has_vectors = false;  // a lane's entries are neighbours along K, and it loads each tensor's at once
  double addend = 0;         // an entry is `(factor + addend) * multiplier`
  double multiplier = 1;
  int offset = 0;  // within the warp's tables
  /// The loads from the header of a block of fields, which is in the stage with them, and the byte of it that each
  /// reads.
  std::map<ir::ValueId, int> staged_loads{};

  int entry_bytes() const { return form == Form::Float ? 4 : 2; }
  /// Long lines are padded, which keeps neighbouring ones out of each other's banks.
  int pitch() const { return (ks * entry_bytes() + 3) / 4 * 4 + (ks * entry_bytes() % 32 == 0 ? 16 : 0); }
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

/// The factor's loads that can be issued a stretch early: those that need no other load, and are not in the stage.
std::vector<ir::ValueId> early_loads(const lowering::Decoding& decoding, const FactorTable& table);

/// Whether each of those is the same all along K, or else is dense and aligned along it.
bool may_load_vectors(const lowering::Decoding& decoding, const FactorTable& table,
                      const std::vector<ir::Buffer>& buffers);

/// Whether a value of the decoding's factors changes along K.
bool varies_along_k(const lowering::Decoding& decoding, ir::ValueId id);

}  // namespace postlude::codegen::cuda
