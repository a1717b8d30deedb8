#pragma once

#include "lowering/decoding/decoding.hpp"

namespace postlude::lowering {

/// Whether a dtype holds every whole number of a range exactly.
bool holds(DType dtype, const IntegerRange& range);

/// Whether `wide` holds every value of `narrow` exactly.
bool holds(DType wide, DType narrow);

/// The range of a sum, a difference or a product, before it wraps or rounds.
std::optional<IntegerRange> range_of(ir::Op op, const IntegerRange& x, const IntegerRange& y);

/// The dtype that bounds an instruction's value: a load's in memory, the one that a cast rounds to, or else its own.
DType stored_dtype(const ir::Instruction& instruction, const std::vector<ir::Buffer>& buffers);

/// What can be proved about the values of a program, whatever its buffers hold.
class ValueFacts {
 public:
  ValueFacts(const ir::Program& program, const std::vector<ir::Buffer>& buffers);

  /// Empty unless the value is always a whole number.
  const std::optional<IntegerRange>& range(ir::ValueId id) const { return ranges_.at(id); }
  /// Whether a floating dtype holds the value without rounding.
  bool is_exact_in(DType dtype, ir::ValueId id) const;

 private:
  std::optional<IntegerRange> find_range(const ir::Instruction& instruction) const;
  std::optional<IntegerRange> range_of_application(const ir::Instruction& instruction) const;

  const ir::Program& program_;
  const std::vector<ir::Buffer>& buffers_;
  std::vector<std::optional<IntegerRange>> ranges_;
};

}  // namespace postlude::lowering
