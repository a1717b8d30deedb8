#pragma once

#include "codegen/code.hpp"
#include "codegen/target.hpp"

namespace postlude::codegen {

std::string_view type_name(DType dtype);

/// One function template for each row of the operation table that has code.
std::string operation_templates();

/// Prints the parts of a scalar program that read the same on every target, and gathers the parameters that they use.
/// Only strides of 0 and 1 are written into the source, so one kernel serves many shapes.
class Printer {
 public:
  /// `coordinates` name the variable that holds each axis. A kernel's second program needs a `prefix` for its
  /// parameters.
  Printer(const ir::Program& program, const lowering::Lowering& lowering, ParameterBlock& parameters,
          std::vector<std::string> coordinates, std::string prefix = "");

  static std::vector<std::string> coordinates_of(const lowering::ProductStage& stage);
  static std::vector<std::string> coordinates_of(const lowering::LoopStage& stage);

  const ir::Program& program() const { return program_; }
  const ir::Buffer& buffer(ir::BufferId id) const { return buffers_[id]; }
  std::string_view stored_type(ir::BufferId id) const { return type_name(buffers_[id].dtype); }
  ParameterBlock& parameters() { return parameters_; }
  const std::string& coordinate(ir::Axis axis) const { return coordinates_.at(axis); }

  /// In a long program, this makes all but the cheapest operations calls. They need the macro NEVER_INLINE.
  void outline_if_long();
  /// The definitions of those calls, which `append_kernel` includes.
  std::string outlined_functions() const;
  /// Adds the operations, the parameters and `body` to `source`, which must have the target's math.
  void append_kernel(Code& source, const Code& body) const;

  static std::string name(ir::ValueId id) { return text_of("v", id); }
  std::string type(ir::ValueId id) const { return text_of("V<", type_name(program_[id].type), ">"); }
  std::string identity(ir::ValueId reduction) const;
  std::string combine(ir::ValueId reduction, const std::string& x, const std::string& y) const;
  /// A reduction's total so far, combined with its term.
  std::string with_term(ir::ValueId reduction) const {
    return combine(reduction, name(reduction), name(program_[reduction].operands[0]));
  }
  /// `combine`, as a lambda.
  std::string combiner(ir::ValueId reduction) const;

  /// A pointer to the current point, but at zero along the axes `except`.
  std::string address(ir::BufferId buffer, const ir::Affine& index, const ir::Axes& except = {});
  std::string stride(ir::BufferId buffer, const ir::Affine& index, ir::Axis axis);
  /// A `RowGroups`, as kernel/row_groups.hpp has it.
  std::string row_groups(ir::BufferId ends, std::string_view tile_rows, std::string_view tiles_across);
  std::string extent(ir::Axis axis);

  /// The value of an iota at the current point, and its step along an axis.
  std::string position(const ir::Affine& index);
  /// The same for a line of the matrix in `buffer`. It shares no parameter with another matrix's, as they may only
  /// happen to be equal in one of the ranges that run this code.
  std::string line_of(ir::BufferId buffer, const ir::Affine& index) { return sum(kNoBuffer - 1 - buffer, index, {}); }
  std::string step(const ir::Affine& index, ir::Axis axis);

  void declare(Code& code, ir::ValueId id, const std::string& expression) const;
  /// Defines a value. `access` spells those that differ between targets: accumulators, iotas, checks and loads.
  void define(Code& code, ir::ValueId id, const std::function<std::string(ir::ValueId)>& access);

  /// Declares each of `axes`, the last of them innermost, as its digit of the mixed-radix number `flat`.
  void decompose(Code& code, std::string_view type, std::string flat, const std::vector<ir::Axis>& axes);

 private:
  struct Fields {
    std::string origin;
    std::map<ir::Axis, std::string> strides;
  };

  static constexpr ir::BufferId kNoBuffer = -1;  // nor has anything below this

  bool may_contract(const ir::Instruction& instruction) const;
  std::string function(const ir::Instruction& instruction);
  const Fields& fields(ir::BufferId buffer, const ir::Affine& index);
  std::string sum(ir::BufferId buffer, const ir::Affine& index, const ir::Axes& except);
  std::string integer_parameter(const std::string& name, const Size& value);

  const ir::Program& program_;
  const std::vector<ir::Buffer>& buffers_;
  ParameterBlock& parameters_;
  std::vector<std::string> coordinates_;
  std::string prefix_;
  std::map<std::pair<ir::BufferId, ir::Affine>, Fields> fields_;
  std::map<std::string, std::string> integers_;
  bool contracts_;
  std::vector<int> uses_;  // of each value
  bool outlines_ = false;
  std::set<ir::Op> outlined_;
};

std::vector<ir::Axis> first_axes(int count);

/// Prints the loop of some reductions that run over the same terms' axes, given a function that defines their terms.
/// Each total is already declared, with its identity.
using ReductionPrinter = std::function<void(const std::vector<ir::ValueId>&, const std::function<void()>&)>;

/// Prints what a loop stage computes at one point. Reductions that do not need each other share a loop.
void print_point(Code& code, Printer& printer, const lowering::LoopStage& stage,
                 const std::function<std::string(ir::ValueId)>& access, const ReductionPrinter& print_reductions);

}  // namespace postlude::codegen
