#include "lowering/decoding/value_facts.hpp"

#include <cmath>

namespace postlude::lowering {
namespace {

using namespace ir;

constexpr double kLargestConstant = 1e18;

IntegerRange range_of(DType integer) {
  return {lowest(integer).exact_integer(integer), highest(integer).exact_integer(integer)};
}

}  // namespace

bool holds(DType dtype, const IntegerRange& range) {
  const Int128 whole = Int128{2} << info(dtype).fraction_bits;
  const IntegerRange held = is_floating(dtype) ? IntegerRange{-whole, whole} : range_of(dtype);
  return held.low <= range.low && range.high <= held.high;
}

bool holds(DType wide, DType narrow) {
  if (!is_floating(narrow)) return holds(wide, range_of(narrow));
  return info(wide).fraction_bits >= info(narrow).fraction_bits &&
         info(wide).exponent_bits >= info(narrow).exponent_bits;
}

std::optional<IntegerRange> range_of(Op op, const IntegerRange& x, const IntegerRange& y) {
  if (op == Op::Add) return IntegerRange{x.low + y.low, x.high + y.high};
  if (op == Op::Sub) return IntegerRange{x.low - y.high, x.high - y.low};
  if (op != Op::Mul || !holds(DType::Int64, x) || !holds(DType::Int64, y)) return std::nullopt;
  const auto [low, high] = std::minmax({x.low * y.low, x.low * y.high, x.high * y.low, x.high * y.high});
  return IntegerRange{low, high};
}

DType stored_dtype(const Instruction& instruction, const std::vector<Buffer>& buffers) {
  if (instruction.opcode == Opcode::Load) return buffers[instruction.buffer].dtype;
  return instruction.opcode == Opcode::Convert ? instruction.through : instruction.type;
}

ValueFacts::ValueFacts(const Program& program, const std::vector<Buffer>& buffers)
    : program_(program), buffers_(buffers) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& instruction = program[id];
    const DType dtype = stored_dtype(instruction, buffers);
    std::optional<IntegerRange> range = find_range(instruction);
    if (!range || !holds(dtype, *range)) range = is_floating(dtype) ? std::nullopt : std::optional(range_of(dtype));
    ranges_.push_back(range);
  }
}

std::optional<IntegerRange> ValueFacts::find_range(const Instruction& instruction) const {
  if (instruction.opcode == Opcode::Convert) return range(instruction.operands[0]);
  if (instruction.opcode == Opcode::Apply) return range_of_application(instruction);
  if (instruction.opcode != Opcode::Constant) return std::nullopt;
  const double real = instruction.value.real();
  if (is_floating(instruction.type) && (std::abs(real) > kLargestConstant || real != std::trunc(real)))
    return std::nullopt;
  const Int128 value =
      is_floating(instruction.type) ? static_cast<Int128>(real) : instruction.value.exact_integer(instruction.type);
  return IntegerRange{value, value};
}

std::optional<IntegerRange> ValueFacts::range_of_application(const Instruction& instruction) const {
  const std::vector<ValueId>& operands = instruction.operands;
  const std::optional<IntegerRange>& x = range(operands[operands.size() == 3 ? 1 : 0]);
  const std::optional<IntegerRange>& y = range(operands.back());
  if (!x || !y) return std::nullopt;
  switch (instruction.op) {
    case Op::Neg: return IntegerRange{-x->high, -x->low};
    case Op::Where:
    case Op::Maximum:
    case Op::Minimum: return IntegerRange{std::min(x->low, y->low), std::max(x->high, y->high)};
    case Op::And:
      if (x->low < 0 && y->low < 0) return std::nullopt;
      return IntegerRange{0, x->low < 0 ? y->high : y->low < 0 ? x->high : std::min(x->high, y->high)};
    case Op::Remainder: return y->low > 0 ? std::optional(IntegerRange{0, y->high - 1}) : std::nullopt;
    case Op::ShiftRight: {
      const int least = static_cast<int>(std::clamp<Int128>(y->low, 0, 63));
      return IntegerRange{std::min<Int128>(x->low >> least, 0), std::max<Int128>(x->high >> least, 0)};
    }
    case Op::FloorDivide:
    case Op::TruncDivide:
      return x->low >= 0 && y->low > 0 ? std::optional(IntegerRange{0, x->high / y->low}) : std::nullopt;
    default: return lowering::range_of(instruction.op, *x, *y);
  }
}

bool ValueFacts::is_exact_in(DType dtype, ValueId id) const {
  const Instruction& instruction = program_[id];
  if (holds(dtype, instruction.type) || (range(id) && holds(dtype, *range(id)))) return true;
  const auto is_exact = [&](ValueId operand) { return is_exact_in(dtype, operand); };
  switch (instruction.opcode) {
    case Opcode::Load: return holds(dtype, buffers_[instruction.buffer].dtype);
    case Opcode::Constant:
      return is_floating(instruction.type) && convert(instruction.value, instruction.type, dtype) == instruction.value;
    case Opcode::Reinterpret: return holds(dtype, instruction.through);
    case Opcode::Convert:
      return holds(dtype, instruction.through) ||
             (holds(instruction.through, dtype) && is_exact(instruction.operands[0]));
    case Opcode::Apply: break;
    default: return false;
  }
  if (instruction.op == Op::Neg) return is_exact(instruction.operands[0]);
  if (instruction.op == Op::Where) return is_exact(instruction.operands[1]) && is_exact(instruction.operands[2]);
  // bfloat16 has all of float32's normal powers of two.
  return instruction.op == Op::Exp2 && dtype == DType::BFloat16 && range(instruction.operands[0]).has_value();
}

}  // namespace postlude::lowering
