#pragma once

#include "ir/program.hpp"
#include "ir/reductions.hpp"

namespace postlude::lowering {

/// Has reductions written as instructions, over some axes of a program.
class ProgramAlgebra final : public ir::Algebra {
 public:
  /// `long_sums` adds in float64, for loops that may run over any number of terms one by one.
  ProgramAlgebra(ir::Program& program, ir::Axes over, bool long_sums)
      : program_(program), over_(std::move(over)), long_sums_(long_sums) {}

  DType type_of(int value) const override { return program_[value].type; }
  int constant(ir::Scalar value, DType type) override { return program_.constant(value, type); }
  int size(const Size& value) override { return program_.size(value); }
  int convert(int value, DType type) override { return program_.convert(value, type); }

  // A weight of one is dropped, so that a weighted reduction shares its instructions with an unweighted one.
  int apply(ir::Op op, std::vector<int> operands) override {
    const ir::Instruction& last = program_[operands.back()];
    const bool is_one = last.opcode == ir::Opcode::Constant && last.value == ir::scalar_of(1, last.type);
    return op == ir::Op::Mul && is_one ? operands[0] : program_.apply(op, std::move(operands));
  }

  int reduce(ir::Op op, int value) override {
    const DType type = type_of(value);
    const bool widens = long_sums_ && op == ir::Op::Add && ir::is_floating(type) && !over_.empty();
    return convert(program_.reduce(op, convert(value, widens ? DType::Float64 : type), over_), type);
  }

 private:
  ir::Program& program_;
  ir::Axes over_;
  bool long_sums_;
};

}  // namespace postlude::lowering
