#pragma once

#include "lowering/stage.hpp"

namespace postlude::codegen::cpu {

/// Parts whose columns take turns in one matrix, as in `y[:, ::2]` and `y[:, 1::2]`. A mainloop multiplies them as one
/// dense part, and the epilogue takes the sums apart.
class Interleaving {
 public:
  explicit Interleaving(const lowering::ProductStage& stage);

  /// How many parts take turns, or 1 if they lie in any other way.
  int period() const { return std::max(length(turns_), 1); }
  int turn_of(int part) const { return turns_.at(part); }

  /// The stage as its mainloop sees it. Its program is only good for its extents.
  lowering::ProductStage merged(lowering::ProductStage stage) const;

 private:
  std::vector<int> turns_;
};

}  // namespace postlude::codegen::cpu
