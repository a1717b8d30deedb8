#pragma once

#include "targets/cpu/schedule/blocking.hpp"

namespace postlude::codegen::cpu {

/// Whether threads would finish sooner by sharing out the columns and storing the product, than by each holding a few
/// whole rows and reading all of B for them.
bool is_too_short_for_whole_rows(const lowering::Product& product, int threads);

/// Estimates a product stage's time in cycles, only well enough to rank its blockings.
class CostModel {
 public:
  explicit CostModel(const Problem& problem);

  /// The time until the last thread finishes. It also sets how many tiles make a task worth handing to a thread.
  double cycles(Candidate& blocking) const;

 private:
  double packing_cycles(const Candidate& blocking) const;
  double row_cycles(const Candidate& blocking) const;
  double tile_cycles(const Candidate& blocking) const;

  const Problem& problem_;
  double cycles_per_row_;  // what the epilogue spends on each row of a tile, however short
};

}  // namespace postlude::codegen::cpu
