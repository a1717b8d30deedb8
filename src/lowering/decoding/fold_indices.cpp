#include "lowering/decoding/fold_indices.hpp"

#include <bit>

#include "lowering/indexer.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

class Folder {
 public:
  Folder(const Program& source, const std::map<Axis, int64_t>& fixed) : source_(source), fixed_(fixed) {
    program_.extents = source.extents;
  }

  Program run(const std::vector<Affine*>& others) {
    std::vector<ValueId> translated;
    for (ValueId id = 0; id < source_.value_count(); ++id) {
      Instruction instruction = source_[id];
      for (ValueId& operand : instruction.operands) operand = translated[operand];
      instruction.index = instruction.index.substitute(
          [&](Axis axis) { return fixed_.contains(axis) ? Affine{fixed_.at(axis)} : Affine::of(axis); });
      translated.push_back(fold(std::move(instruction)));
    }
    program_.stores = source_.stores;
    for (Store& store : program_.stores) store.value = translated[store.value];
    for (Affine* other : others) *other = indexer_.resolve(*other);
    return program_.substituted(program_.extents, [&](Axis axis) { return indexer_.resolve(Affine::of(axis)); });
  }

 private:
  ValueId fold(Instruction instruction) {
    const bool is_cast = instruction.opcode == Opcode::Convert;
    const DType dtype = is_cast ? instruction.through : instruction.type;
    if (instruction.opcode == Opcode::Load && !instruction.operands.empty()) {
      if (const std::optional<Affine> offset = affine_of(instruction.operands[0]))
        return program_.load(instruction.buffer, dtype, instruction.index + *offset);
    } else if (const std::optional<bool> answer = compare(instruction)) {
      return program_.constant(Scalar::of_integer(*answer), DType::Bool);
    } else if (const std::optional<Affine> result = compute(instruction); result && fits(*result, dtype)) {
      const ValueId id = program_.convert(program_.iota(*result), instruction.type);
      known_[id] = *result;
      return id;
    }
    return program_.add(std::move(instruction));
  }

  std::optional<Affine> affine_of(ValueId id) const {
    const Instruction& instruction = program_[id];
    if (known_.contains(id)) return indexer_.resolve(known_.at(id));
    if (instruction.opcode != Opcode::Constant || !is_integer(instruction.type)) return std::nullopt;
    // Larger numbers are no indices, and their products could overflow.
    const Int128 value = instruction.value.exact_integer(instruction.type);
    return value == static_cast<std::int32_t>(value) ? std::optional(Affine{instruction.value.integer()})
                                                     : std::nullopt;
  }

  bool fits(const Affine& value, DType dtype) const {
    if (!is_integer(dtype)) return false;
    const auto [low, high] = indexer_.range(value);
    const DType bounded = bytes_of(dtype) < 8 ? dtype : DType::Int32;
    return low >= (dtype == DType::UInt64 ? 0 : lowest(bounded).integer()) && high <= highest(bounded).integer();
  }

  std::optional<std::pair<Affine, Affine>> operands_of(const Instruction& instruction) const {
    if (instruction.opcode != Opcode::Apply || instruction.operands.size() != 2) return std::nullopt;
    const std::optional<Affine> x = affine_of(instruction.operands[0]);
    const std::optional<Affine> y = affine_of(instruction.operands[1]);
    return x && y ? std::optional(std::pair(*x, *y)) : std::nullopt;
  }

  std::optional<bool> compare(const Instruction& instruction) const {
    const auto operands = operands_of(instruction);
    if (!operands || info(instruction.op).typing != Typing::Comparison) return std::nullopt;
    const auto [low, high] = indexer_.range(operands->first + operands->second * -1);
    std::set<bool> answers;
    for (const int sign : {-1, 0, 1}) {
      if ((sign < 0 && low >= 0) || (sign > 0 && high <= 0) || (sign == 0 && (low > 0 || high < 0))) continue;
      answers.insert(evaluate(instruction.op, DType::Int64, std::array{Scalar::of_integer(sign), Scalar{}}).bits != 0);
    }
    return answers.size() == 1 ? std::optional(*answers.begin()) : std::nullopt;
  }

  std::optional<Affine> compute(const Instruction& instruction) {
    if (instruction.opcode == Opcode::Iota || instruction.opcode == Opcode::Size) return instruction.index;
    if (instruction.opcode == Opcode::Convert) return affine_of(instruction.operands[0]);
    const auto operands = operands_of(instruction);
    if (!operands) return std::nullopt;
    const auto& [x, y] = *operands;
    const Op op = instruction.op;
    if (op == Op::Add || op == Op::Sub) return x + y * (op == Op::Add ? 1 : -1);
    if (op == Op::Mul && x.is_constant()) return y * x.constant;
    if (op == Op::Maximum || op == Op::Minimum) {
      const auto [low, high] = indexer_.range(x + y * -1);
      if (low < 0 && high > 0) return std::nullopt;
      return (low >= 0) == (op == Op::Maximum) ? x : y;
    }
    if (!y.is_constant() || y.constant < 0) return std::nullopt;
    if (op == Op::Mul) return x * y.constant;
    if (op == Op::FloorDivide || op == Op::TruncDivide) return divide(x, y.constant, false);
    if (op == Op::Remainder || op == Op::Fmod) return divide(x, y.constant, true);
    const auto bits = static_cast<std::uint64_t>(y.constant.value());
    if (op == Op::And && std::has_single_bit(bits + 1)) return divide(x, bits + 1, true);
    if (op == Op::ShiftRight && bits < 31) return divide(x, 1 << bits, false);
    return op == Op::ShiftLeft && bits < 31 ? std::optional(x * (1 << bits)) : std::nullopt;
  }

  std::optional<Affine> divide(const Affine& x, const Size& divisor, bool wants_remainder) {
    if (divisor == 0 || indexer_.range(x).first < 0) return std::nullopt;
    const auto [quotient, remainder] = indexer_.divide({x}, divisor);
    return quotient.computed ? std::nullopt : std::optional((wants_remainder ? remainder : quotient).affine);
  }

  const Program& source_;
  const std::map<Axis, int64_t>& fixed_;
  Program program_;
  Indexer indexer_{program_, Indexer::Splits::Ragged};
  std::map<ValueId, Affine> known_;
};

}  // namespace

Program fold_indices(const Program& program, const std::map<Axis, int64_t>& fixed, const std::vector<Affine*>& others) {
  return Folder(program, fixed).run(others);
}

}  // namespace postlude::lowering
