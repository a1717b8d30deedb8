#pragma once

#include <optional>

#include "ir/affine.hpp"
#include "ir/graph.hpp"
#include "ir/signature.hpp"

namespace postlude::ir {

using ValueId = int;

enum class Opcode : std::uint8_t {
  Accumulator,  // the product at the row-major position `index`; in a finished stage, part `index.constant`
  Load,         // `buffer` at `index`, plus the operand if there is one
  Constant,     // `value`
  Size,         // the constant term of `index`, passed at run time
  Iota,         // `index`, as an int64
  Apply,        // `op`
  Convert,      // a cast to `through`
  Reinterpret,  // the bits of an integer, as the floating dtype `through`
  Reduce,       // the operand over the axes `over`, combined by `op`: add, mul, maximum or minimum. See `sum_of`
  Check,        // the second operand, a bool. Where it is false the call fails with `fault`, and reports the first
  /// A list of the operand's first `count` values over the axes `over`, in the order of `op`: maximum or minimum. Each
  /// has a position, which is the int32 second operand in a loop stage, and `index` in a product stage.
  TopK,
  PartialTopK,  // the same for the columns of one tile. It is only ever stored, and its positions go to `buffer`
  NthValue,     // of the list that is its operand, at `index`
  NthPosition,  // the same, as an int64
};

struct Instruction {
  Opcode opcode{};
  DType type{};  // always a compute dtype
  std::vector<ValueId> operands{};
  Op op{};
  DType through{};
  BufferId buffer = 0;
  Affine index{};
  Axes over{};
  Scalar value{};
  Fault fault{};
  Size count{};

  bool is_list() const { return opcode == Opcode::TopK || opcode == Opcode::PartialTopK; }
  /// For a reduction whose number of terms depends on the data, that number.
  std::optional<ValueId> term_count() const {
    return opcode == Opcode::Reduce && operands.size() > 1 ? std::optional(operands[1]) : std::nullopt;
  }
  auto operator<=>(const Instruction&) const = default;
};

/// Writes `value`, converted to the buffer's dtype, at every point of the axes `over` where `when` holds.
struct Store {
  BufferId buffer = 0;
  Affine address{};
  ValueId value = 0;
  Axes over{};
  std::optional<ValueId> when{};
  /// Not empty for a partial result: the axes that a later stage finishes reducing. The plan then extends `address`
  /// so that each tile along them writes a slot of its own.
  Axes unfinished{};
  std::optional<ValueId> offset{};  // added to `address`. A store that has one also has a `when`

  /// Its value, and its condition and offset if it has them.
  IdSet operands() const { return {value, when.value_or(value), offset.value_or(value)}; }
  /// Replaces each of its operands by that operand's entry in `translated`.
  void translate(const std::vector<ValueId>& translated) {
    value = translated[value];
    if (when) when = translated[*when];
    if (offset) offset = translated[*offset];
  }
};

/// What a kernel computes at one point of its iteration space, in SSA form. Layout operations are gone: all that is
/// left of them is the coefficients of addresses. Equal instructions are merged, and constants folded, as they come.
class Program {
 public:
  ValueId add(Instruction instruction);
  ValueId constant(Scalar value, DType type);
  ValueId number(double value, DType type) { return constant(scalar_of(value, type), type); }
  ValueId size(const Size& value);
  ValueId iota(const Affine& index);
  ValueId load(BufferId buffer, DType stored, const Affine& address, std::optional<ValueId> offset = std::nullopt);
  ValueId apply(Op op, std::vector<ValueId> operands);
  ValueId convert(ValueId x, DType through);
  ValueId reinterpret(ValueId x, DType through);
  ValueId reduce(Op op, ValueId x, const Axes& over);
  /// The sum of `x` over the first `count` steps of `axis`. The axis's extent is only the usual count, for scheduling.
  /// `x` must be safe to compute at later steps too, unless no point has any terms.
  ValueId sum_of(ValueId x, Axis axis, ValueId count);
  ValueId check(Fault fault, ValueId index, ValueId condition);

  Axis add_axis(const Size& extent);

  const Instruction& operator[](ValueId id) const { return instructions_.at(id); }
  int value_count() const { return length(instructions_); }
  /// The axes along which a value changes.
  const Axes& variance(ValueId id) const { return variances_.at(id); }

  /// A value, and all that it is computed from.
  IdSet cone(ValueId root) const;

  /// The same program over axes of the given extents, less whatever no store needs.
  /// `change` may edit each instruction, whose operands are already translated.
  Program transformed(Sizes new_extents, const std::function<void(Instruction&)>& change) const;
  /// The same, with each axis replaced.
  Program substituted(Sizes new_extents, const std::function<Affine(Axis)>& replacement) const;

  Sizes extents;  // of each axis
  std::vector<Store> stores;

 private:
  std::optional<ValueId> fold(const Instruction& instruction);
  std::optional<Affine> as_position(ValueId id) const;
  std::optional<ValueId> fold_offset(Instruction load);

  std::vector<Instruction> instructions_;
  std::vector<Axes> variances_;
  std::map<Instruction, ValueId> known_;
};

/// What a reduction by `op` starts from, and what padding contributes to it.
Scalar identity_of(Op op, DType type);

std::string to_text(const Program& program, const std::vector<Buffer>& buffers);

}  // namespace postlude::ir
