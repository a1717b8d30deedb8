#include "lowering/decoding/bit_field.hpp"

#include <bit>

#include "lowering/decoding/value_facts.hpp"
#include "lowering/stage.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;
using Mask = std::uint64_t;

constexpr Mask kAll = ~Mask{0};
constexpr int kWidestField = 8;

Mask low_bits(int count) { return count >= 64 ? kAll : (Mask{1} << count) - 1; }

// A value is extended to 64 bits, so whoever needs the bits above a signed dtype's needs its sign.
Mask within(DType dtype, Mask needed) {
  if (!is_integer(dtype)) return needed == 0 ? 0 : low_bits(8 * bytes_of(dtype));
  const int width = 8 * bytes_of(dtype);
  const bool needs_sign = info(dtype).category == Category::Signed && (needed & ~low_bits(width)) != 0;
  return (needed & low_bits(width)) | (needs_sign ? Mask{1} << (width - 1) : 0);
}

Mask before_right_shift(Mask needed, int count) {
  return needed << count | ((needed & ~low_bits(64 - count)) != 0 ? Mask{1} << 63 : 0);
}

// Which bits of an operand can affect the bits `needed` of an operation on integers.
Mask needed_of(const Program& program, const ValueFacts& facts, const Instruction& instruction, int side, Mask needed) {
  const Instruction& other = program[instruction.operands[instruction.operands.size() == 2 ? 1 - side : 0]];
  const bool has_constant = other.opcode == Opcode::Constant;
  const Mask constant = other.value.bits;
  const bool by_power = has_constant && std::has_single_bit(constant) && other.value.integer() > 0;
  const bool by_count = side == 0 && has_constant && constant < 8U * bytes_of(instruction.type);
  const Mask carries = low_bits(64 - std::countl_zero(needed));
  switch (instruction.op) {
    case Op::And: return has_constant ? needed & constant : needed;
    case Op::Or: return has_constant ? needed & ~constant : needed;
    case Op::Xor: return needed;
    case Op::Where: return side == 0 ? kAll : needed;
    case Op::Add:
    case Op::Sub:
    case Op::Neg: return carries;
    case Op::Mul: return by_power ? needed >> std::countr_zero(constant) : carries;
    case Op::ShiftLeft: return by_count ? needed >> constant : kAll;
    case Op::ShiftRight: return by_count ? before_right_shift(needed, static_cast<int>(constant)) : kAll;
    case Op::Fmod:
    case Op::TruncDivide:
      if (facts.range(instruction.operands[0])->low < 0) return kAll;
      [[fallthrough]];
    case Op::Remainder:
    case Op::FloorDivide:
      if (side == 1 || !by_power) return kAll;
      return instruction.op == Op::Fmod || instruction.op == Op::Remainder
                 ? needed & (constant - 1)
                 : before_right_shift(needed, std::countr_zero(constant));
    default: return kAll;
  }
}

// For each value, the bits of it that can affect the result. For a load, those are bits as they are stored.
std::vector<Mask> needed_bits(const Program& program, const std::vector<Buffer>& buffers) {
  const ValueFacts facts(program, buffers);
  std::vector<Mask> needed(program.value_count());
  needed[program.stores[0].value] = kAll;
  for (ValueId id = program.value_count() - 1; id >= 0; --id) {
    const Instruction& instruction = program[id];
    const bool is_cast = instruction.opcode == Opcode::Convert;
    const DType stored = stored_dtype(instruction, buffers);
    needed[id] = within(stored, within(instruction.type, needed[id]));
    for (int side = 0; side < length(instruction.operands) && needed[id] != 0; ++side) {
      needed[instruction.operands[side]] |= !is_integer(stored) ? kAll
                                            : is_cast           ? needed[id]
                                            : instruction.opcode == Opcode::Apply
                                                ? needed_of(program, facts, instruction, side, needed[id])
                                                : kAll;
    }
  }
  return needed;
}

// The result where the load `source` holds `word`. Values that cannot affect it are taken as zero.
ValueId evaluate_at(const Program& program, const std::vector<Mask>& needed, ValueId source, Scalar word,
                    Program& tables) {
  std::vector<ValueId> values;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    Instruction instruction = program[id];
    for (ValueId& operand : instruction.operands) operand = values[operand];
    if (id == source || (needed[id] == 0 && instruction.opcode != Opcode::Constant)) {
      values.push_back(tables.constant(id == source ? word : Scalar{}, instruction.type));
      continue;
    }
    // A table's length is a symbol if it happens to equal M, and the check of an index against it must still fold.
    if (instruction.opcode == Opcode::Size) {
      values.push_back(tables.constant(Scalar::of_integer(instruction.index.constant.value()), instruction.type));
      continue;
    }
    if (instruction.opcode == Opcode::Load && !instruction.operands.empty() &&
        tables[instruction.operands[0]].opcode == Opcode::Constant) {
      instruction.index.constant += tables[instruction.operands[0]].value.integer();
      instruction.operands.clear();
    }
    values.push_back(tables.add(std::move(instruction)));
    if (tables[values.back()].opcode == Opcode::Check) throw Unfusable{"a field's value may fail a check"};
  }
  return values[program.stores[0].value];
}

// The one load whose place depends on the axes.
ValueId find_source(const Program& program, const std::vector<Mask>& needed) {
  std::vector<ValueId> sources;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (needed[id] == 0 || program[id].index.is_constant()) continue;
    if (program[id].opcode != Opcode::Load) throw Unfusable{kDistantFields};
    if (!program[id].operands.empty()) throw Unfusable{"its elements, or their scales, are gathered"};
    sources.push_back(id);
  }
  if (sources.size() != 1) throw Unfusable{"it is computed from more than one field and a scale that groups share"};
  return sources[0];
}

}  // namespace

BitField find_bit_field(const Program& program, const std::vector<Buffer>& buffers, Program& tables) {
  const std::vector<Mask> needed = needed_bits(program, buffers);
  const ValueId source = find_source(program, needed);
  const Instruction& load = program[source];
  const DType dtype = buffers[load.buffer].dtype;
  int first = std::countr_zero(needed[source]);
  const int span = 64 - std::countl_zero(needed[source]) - first;
  if (span > kWidestField || dtype == DType::Bool) throw Unfusable{"it is computed"};

  std::vector<ValueId> values;
  for (Mask code = 0; code < Mask{1} << span; ++code) {
    const Mask word = code << first;
    values.push_back(evaluate_at(program, needed, source, read_scalar(&word, dtype), tables));
  }
  // The analysis may keep bits that make no difference, as in `(byte - byte % 16) // 16`.
  Mask used = 0;
  for (Mask code = 0; code < values.size(); ++code) {
    for (int bit = 0; bit < span; ++bit) used |= values[code] != values[code ^ 1U << bit] ? 1U << bit : 0;
  }
  const int unused = used == 0 ? 0 : std::countr_zero(used);
  const int bits = 64 - std::countl_zero(used) - unused;
  first += unused;
  if (bits < 2 || kWidestField % bits != 0 || first % bits != 0)
    throw Unfusable{
        text_of("its fields have ", bits, " bits from bit ", first, ", and not 2, 4 or 8 that are aligned")};
  BitField field{load.buffer, load.index * (8 * bytes_of(dtype)) + Affine{first}, bits, {}};
  for (int code = 0; code < 1 << bits; ++code) field.values.push_back(values[code << unused]);
  return field;
}

}  // namespace postlude::lowering
