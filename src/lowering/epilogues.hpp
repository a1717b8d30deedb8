#pragma once

#include <limits>

#include "lowering/lowering.hpp"

namespace postlude::lowering {

constexpr int64_t kAnySpan = std::numeric_limits<int64_t>::max();

/// Gathers programs that read one product's accumulator into as few product stages as can hold them.
class Epilogues {
 public:
  Epilogues(Lowering& lowering, const TileLimits& limits) : lowering_(lowering), limits_(limits) {}

  /// Adds all of the pieces, or throws `Unfusable` and adds none. They may make a tile hold up to `span` columns.
  void add(const std::vector<ir::Program>& pieces, const Size& span);
  /// An output that does not need the product may join a stage that is already planned, but never adds one.
  bool add_beside(const Output& output);
  /// Gives the stages to the lowering.
  void finish();

 private:
  struct Epilogue {
    std::vector<ir::Program> pieces;
    ProductStage stage;
  };

  void place(std::vector<Epilogue>& epilogues, const ir::Program& piece, const Size& span) const;

  Lowering& lowering_;
  TileLimits limits_;
  std::vector<Epilogue> epilogues_;
  std::set<ir::BufferId> beside_;
};

}  // namespace postlude::lowering
