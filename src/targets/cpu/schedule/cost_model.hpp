#pragma once

#include "targets/cpu/schedule/blocking.hpp"

namespace postlude::codegen::cpu {

/// Whether threads would finish sooner by sharing out the columns and storing the product, than by each holding a few
/// whole rows and reading all of B for them.
bool is_too_short_for_whole_rows(const lowering::Product& product, int threads);

/// Estimates a product stage's time in cycles, only well enough to rank its blockings.
class CostModel {
 public:
  CostModel(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const Processor& processor);

  /// How many tiles make a task long enough to be worth handing to a thread.
  int64_t tiles_per_task(const Blocking& blocking) const;
  /// The time until the last thread finishes.
  double cycles(const Blocking& blocking) const;

 private:
  double packing_cycles(const Blocking& blocking) const;
  double row_cycles(const Blocking& blocking) const;
  double tile_cycles(const Blocking& blocking) const;

  const lowering::ProductStage& stage_;
  Processor processor_;
  double cycles_per_row_ = 0;  // what the epilogue spends on each row of a tile, however short
  double cycles_per_column_ = 0;
  double cycles_per_vector_ = 0;
};

}  // namespace postlude::codegen::cpu
