#pragma once

#include "ir/program.hpp"

namespace postlude::lowering {

struct Term {
  ir::ValueId value = 0;
  ir::ValueId companion = 0;  // its position for argmax and argmin, and its weight for a shifted dot
};

/// What is known of some of a reduction's terms. The last entry is the reduction's value over those terms.
using Summary = std::vector<ir::ValueId>;

bool needs_positions(ir::Reduction reduction);
bool needs_companions(ir::Reduction reduction);

/// The narrowest type for positions below `count`.
DType position_type(int64_t count);

std::vector<DType> summary_types(ir::Reduction reduction, DType values, DType positions, DType result);

/// Writes every reduction in terms of the four that back ends know: sum, product, maximum and minimum. Those that
/// need more make two passes over their terms, which is as steady under a large mean as a running update, and cheaper.
class Combiner {
 public:
  /// `long_sums` adds in float64, for loops that may run over any number of terms one by one.
  Combiner(ir::Program& program, ir::Axes over, DType result, bool long_sums)
      : program_(program), over_(std::move(over)), result_(result), long_sums_(long_sums) {}

  /// Reduces all of `terms`, each at every point of the axes. `count` is how many that makes, if it is known.
  Summary summarise(ir::Reduction reduction, const std::vector<Term>& terms,
                    std::optional<int64_t> count = std::nullopt);

  /// Reduces summaries, one at every point of the axes.
  Summary merge(ir::Reduction reduction, const Summary& partial);

 private:
  ir::ValueId reduce(ir::Op op, ir::ValueId value);
  ir::ValueId reduce(ir::Op op, const std::vector<Term>& terms, const std::function<ir::ValueId(Term)>& map);
  ir::ValueId shift_for(ir::ValueId peak);
  ir::ValueId square_of_difference(ir::ValueId x, ir::ValueId y);

  ir::Program& program_;
  ir::Axes over_;
  DType result_;  // what the reduction's value is held in
  bool long_sums_;
};

}  // namespace postlude::lowering
