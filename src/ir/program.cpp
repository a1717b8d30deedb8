#include "ir/program.hpp"

#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::ir {
namespace {

std::string to_string(const Axes& axes) {
  return join(axes, ", ", [](Axis axis) { return text_of("i", axis); });
}

std::string describe(const Instruction& instruction, const std::vector<Buffer>& buffers) {
  const std::string operands = join(instruction.operands, ", ", [](ValueId id) { return text_of("v", id); });
  switch (instruction.opcode) {
    case Opcode::Accumulator: return text_of("accum[", to_string(instruction.index), "]");
    case Opcode::Load:
      return text_of(buffers[instruction.buffer].name, "[", to_string(instruction.index), operands.empty() ? "" : " + ",
                     operands, "]");
    case Opcode::Constant: return to_string(instruction.value, instruction.type);
    case Opcode::Size: return text_of("size ", to_string(instruction.index));
    case Opcode::Iota: return to_string(instruction.index);
    case Opcode::Apply: return text_of(info(instruction.op).name, "(", operands, ")");
    case Opcode::Convert: return text_of(info(instruction.through).short_name, "(", operands, ")");
    case Opcode::Reinterpret: return text_of(operands, " as ", info(instruction.through).short_name);
    case Opcode::Check: return text_of("check(", operands, ")");
    case Opcode::TopK:
    case Opcode::PartialTopK:
      return text_of("top ", instruction.count.example(), " of ", operands, " by ", info(instruction.op).name, " over ",
                     to_string(instruction.over));
    case Opcode::NthValue: return text_of(operands, ".values[", to_string(instruction.index), "]");
    case Opcode::NthPosition: return text_of(operands, ".positions[", to_string(instruction.index), "]");
    case Opcode::Reduce:
      return text_of("reduce ", operands, " by ", info(instruction.op).name, " over ", to_string(instruction.over));
  }
  return {};
}

}  // namespace

ValueId Program::add(Instruction instruction) {
  if (const std::optional<ValueId> folded = fold(instruction)) return *folded;
  const auto [entry, fresh] = known_.try_emplace(instruction, value_count());
  if (fresh) {
    Axes variance = instruction.index.axes();
    for (const ValueId operand : instruction.operands) variance = std::move(variance) | variances_.at(operand);
    variances_.push_back(std::move(variance) - instruction.over);
    instructions_.push_back(std::move(instruction));
  }
  return entry->second;
}

std::optional<ValueId> Program::fold(const Instruction& instruction) {
  const std::vector<ValueId>& operands = instruction.operands;
  if (instruction.opcode == Opcode::Iota && instruction.index.is_constant()) {
    const Size& position = instruction.index.constant;
    return position.is_constant() ? constant(Scalar::of_integer(position.value()), DType::Int64) : size(position);
  }
  if (operands.empty() || instruction.is_list()) return std::nullopt;
  if (instruction.opcode == Opcode::Load) return fold_offset(instruction);
  if (instruction.opcode == Opcode::Check) {
    const Instruction& condition = instructions_[operands[1]];
    const bool always_holds = condition.opcode == Opcode::Constant && condition.value.bits != 0;
    return always_holds ? std::optional(operands[1]) : std::nullopt;
  }
  const DType type = instructions_[operands.back()].type;
  if (instruction.opcode == Opcode::Reduce) return instruction.over.empty() ? std::optional(operands[0]) : std::nullopt;
  if (instruction.opcode == Opcode::Convert && instruction.through == type) return operands[0];

  std::vector<Scalar> values;
  for (const ValueId operand : operands) {
    if (instructions_[operand].opcode != Opcode::Constant) break;
    values.push_back(instructions_[operand].value);
  }
  const bool applies = instruction.opcode == Opcode::Apply;
  if (applies && instruction.op == Op::Where && !values.empty()) return operands[values[0].bits != 0 ? 1 : 2];
  if (applies && instruction.op == Op::Add) {
    // As one iota, a position such as `batch * rows + row` does not keep those two axes from being merged.
    const std::optional<Affine> x = as_position(operands[0]);
    const std::optional<Affine> y = as_position(operands[1]);
    if (x && y) return iota(*x + *y);
    if (x && instructions_[operands[1]].opcode == Opcode::Size) return iota(*x + instructions_[operands[1]].index);
  }
  if (values.size() < operands.size()) return std::nullopt;
  if (instruction.opcode == Opcode::Reinterpret)
    return constant(read_scalar(&values[0].bits, instruction.through), instruction.type);
  return constant(applies ? evaluate(instruction.op, type, values) : ir::convert(values[0], type, instruction.through),
                  instruction.type);
}

// What a value is, if it is an iota or a multiple of one.
std::optional<Affine> Program::as_position(ValueId id) const {
  const Instruction& value = instructions_[id];
  const bool scaled =
      value.opcode == Opcode::Apply && value.op == Op::Mul && instructions_[value.operands[1]].opcode == Opcode::Size;
  const Instruction& steps = scaled ? instructions_[value.operands[0]] : value;
  if (steps.opcode != Opcode::Iota) return std::nullopt;
  return steps.index * (scaled ? instructions_[value.operands[1]].index.constant : 1);
}

// An offset that is affine after all joins the load's index, where copies can see it.
std::optional<ValueId> Program::fold_offset(Instruction load) {
  const std::optional<Affine> offset = as_position(load.operands[0]);
  if (!offset) return std::nullopt;
  load.index = load.index + *offset;
  load.operands.clear();
  return add(std::move(load));
}

ValueId Program::constant(Scalar value, DType type) {
  return add({.opcode = Opcode::Constant, .type = type, .value = ir::convert(value, type, type)});
}

ValueId Program::size(const Size& value) {
  return add({.opcode = Opcode::Size, .type = DType::Int64, .index = {value}});
}

ValueId Program::iota(const Affine& index) {
  return add({.opcode = Opcode::Iota, .type = DType::Int64, .index = index});
}

ValueId Program::load(BufferId buffer, DType stored, const Affine& address, std::optional<ValueId> offset) {
  Instruction instruction{.opcode = Opcode::Load, .type = compute_dtype(stored), .buffer = buffer, .index = address};
  if (offset) instruction.operands = {*offset};
  return add(std::move(instruction));
}

ValueId Program::apply(Op op, std::vector<ValueId> operands) {
  const DType type = instructions_.at(operands.back()).type;
  expect(accepts(op, type) && length(operands) == info(op).arity, "an instruction takes its operands");
  return add({Opcode::Apply, result_dtype(op, type), std::move(operands), op});
}

ValueId Program::convert(ValueId x, DType through) {
  return add({.opcode = Opcode::Convert, .type = compute_dtype(through), .operands = {x}, .through = through});
}

ValueId Program::reinterpret(ValueId x, DType through) {
  return add({.opcode = Opcode::Reinterpret, .type = compute_dtype(through), .operands = {x}, .through = through});
}

ValueId Program::reduce(Op op, ValueId x, const Axes& over) {
  return add({.opcode = Opcode::Reduce, .type = instructions_.at(x).type, .operands = {x}, .op = op, .over = over});
}

ValueId Program::sum_of(ValueId x, Axis axis, ValueId count) {
  return add({.opcode = Opcode::Reduce,
              .type = instructions_.at(x).type,
              .operands = {x, count},
              .op = Op::Add,
              .over = {axis}});
}

ValueId Program::check(Fault fault, ValueId index, ValueId condition) {
  return add({.opcode = Opcode::Check, .type = DType::Bool, .operands = {index, condition}, .fault = fault});
}

Axis Program::add_axis(const Size& extent) {
  extents.push_back(extent);
  return length(extents) - 1;
}

IdSet Program::cone(ValueId root) const {
  IdSet found = {root};
  for (auto id = found.rbegin(); id != found.rend(); ++id)
    found.insert(instructions_[*id].operands.begin(), instructions_[*id].operands.end());
  return found;
}

Program Program::transformed(Sizes new_extents, const std::function<void(Instruction&)>& change) const {
  std::vector<bool> needed(instructions_.size());
  for (const Store& store : stores) {
    for (const ValueId operand : store.operands()) needed[operand] = true;
  }
  for (ValueId id = value_count() - 1; id >= 0; --id) {
    for (const ValueId operand : instructions_[id].operands) needed[operand] = needed[operand] || needed[id];
  }
  Program result;
  result.extents = std::move(new_extents);
  std::vector<ValueId> translated(instructions_.size());
  for (ValueId id = 0; id < value_count(); ++id) {
    if (!needed[id]) continue;
    Instruction instruction = instructions_[id];
    for (ValueId& operand : instruction.operands) operand = translated[operand];
    if (change) change(instruction);
    translated[id] = result.add(std::move(instruction));
  }
  result.stores = stores;
  for (Store& store : result.stores) store.translate(translated);
  return result;
}

Program Program::substituted(Sizes new_extents, const std::function<Affine(Axis)>& replacement) const {
  const auto replace_all = [&](const Axes& axes) {
    Axes replaced;
    for (const Axis axis : axes) replaced = std::move(replaced) | replacement(axis).axes();
    return replaced;
  };
  Program result = transformed(std::move(new_extents), [&](Instruction& instruction) {
    instruction.index = instruction.index.substitute(replacement);
    instruction.over = replace_all(instruction.over);
  });
  for (Store& store : result.stores) {
    store.address = store.address.substitute(replacement);
    store.over = replace_all(store.over);
    store.unfinished = replace_all(store.unfinished);
  }
  return result;
}

Scalar identity_of(Op op, DType type) {
  if (op == Op::Maximum) return lowest(type);
  if (op == Op::Minimum) return highest(type);
  return scalar_of(op == Op::Mul ? 1 : 0, type);
}

std::string to_text(const Program& program, const std::vector<Buffer>& buffers) {
  std::string text = text_of("extents ", to_string(program.extents), "\n");
  for (ValueId id = 0; id < program.value_count(); ++id) {
    text += text_of("v", id, ": ", info(program[id].type).short_name, " = ", describe(program[id], buffers), "\n");
  }
  for (const Store& store : program.stores) {
    text += text_of(buffers[store.buffer].name, "[", to_string(store.address),
                    store.offset ? text_of(" + v", *store.offset) : "", "] = v", store.value);
    if (store.when) text += text_of(" when v", *store.when);
    if (!store.unfinished.empty()) text += text_of(", partial over ", to_string(store.unfinished));
    text += "\n";
  }
  return text;
}

}  // namespace postlude::ir
