#include "codegen/printer.hpp"

#include <numeric>

#include <cmath>

namespace postlude::codegen {
namespace {

using namespace ir;

// A compiler's time grows faster than a function's length, and for chains of some operations exponentially.
constexpr int kMaxInlined = 128;

bool is_one_instruction(Op op) { return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Neg; }

std::string literal(Scalar value, DType type) {
  std::string digits = to_string(value, type);
  if (is_floating(type) && std::isnan(value.real())) digits = "not_a_number()";
  if (is_floating(type) && std::isinf(value.real())) digits = value.real() < 0 ? "-infinity()" : "infinity()";
  if (bytes_of(type) == 8 && is_integer(type) && value.integer() != static_cast<std::int32_t>(value.bits))
    digits = text_of(value.bits, "ULL");
  return fill_in("V<$>($)", type_name(type), digits);
}

}  // namespace

std::string_view type_name(DType dtype) { return info(dtype).short_name; }

std::string operation_templates() {
  std::string text;
  for (const Operation& operation : operations()) {
    if (operation.code.empty()) continue;
    text += fill_in("template <class T> FN $ $($) { return $; }\n",
                    operation.typing == Typing::Comparison ? "V<bool>" : "T", operation.name,
                    std::string_view("T x, T y, T z").substr(0, 5 * operation.arity - 2), operation.code);
  }
  return text;
}

Printer::Printer(const Program& program, const lowering::Lowering& lowering, ParameterBlock& parameters,
                 std::vector<std::string> coordinates, std::string prefix)
    : program_(program),
      buffers_(lowering.buffers),
      parameters_(parameters),
      coordinates_(std::move(coordinates)),
      prefix_(std::move(prefix)),
      contracts_(!lowering.subtracts_peak),
      uses_(program.value_count()) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    for (const ValueId operand : program[id].operands) ++uses_[operand];
  }
  for (const Store& store : program.stores) ++uses_[store.value];
}

std::vector<std::string> Printer::coordinates_of(const lowering::ProductStage& stage) {
  std::vector<std::string> names = {"row", "group", "column", "tile.row_slot", "tile.group_slot", "tile.column_slot"};
  for (int batch = 0; batch < stage.batch_rank(); ++batch) names.push_back(fill_in("tile.batch[$]", batch));
  return names;
}

std::vector<std::string> Printer::coordinates_of(const lowering::LoopStage& stage) {
  std::vector<std::string> names;
  names.reserve(stage.program.extents.size());
  for (Axis axis = 0; axis < length(stage.program.extents); ++axis) names.push_back(text_of("i", axis));
  return names;
}

void Printer::outline_if_long() {
  int count = 0;
  for (ValueId id = 0; id < program_.value_count(); ++id)
    count += program_[id].opcode == Opcode::Apply && !is_one_instruction(program_[id].op) ? 1 : 0;
  outlines_ = count > kMaxInlined;
}

// A product that has another use is rounded for that one, and must be the same number here, or `q - q` would not be 0.
bool Printer::may_contract(const Instruction& instruction) const {
  return contracts_ && std::ranges::none_of(instruction.operands, [&](ValueId id) {
           const Instruction& operand = program_[id];
           return operand.opcode == Opcode::Apply && operand.op == Op::Mul && uses_[id] > 1;
         });
}

std::string Printer::function(const Instruction& instruction) {
  const Op op = instruction.op;
  if ((op == Op::Add || op == Op::Sub) && is_floating(instruction.type) && !may_contract(instruction))
    return text_of("uncontracted_", info(op).name);
  if (!outlines_ || is_one_instruction(op)) return std::string(info(op).name);
  outlined_.insert(op);
  return text_of("call_", info(op).name);
}

std::string Printer::outlined_functions() const {
  return join(outlined_, "", [](Op op) {
    return fill_in("template <class... T> NEVER_INLINE static auto call_$(T... x) { return $(x...); }\n", info(op).name,
                   info(op).name);
  });
}

std::string Printer::identity(ValueId reduction) const {
  const Instruction& instruction = program_[reduction];
  return literal(identity_of(instruction.op, instruction.type), instruction.type);
}

std::string Printer::combine(ValueId reduction, const std::string& x, const std::string& y) const {
  return fill_in("$($, $)", info(program_[reduction].op).name, x, y);
}

std::string Printer::integer_parameter(const std::string& name, const Size& value) {
  const auto [entry, fresh] = integers_.try_emplace(name);
  if (fresh) entry->second = parameters_.add_integer(prefix_ + name, value);
  return entry->second;
}

const Printer::Fields& Printer::fields(BufferId buffer, const Affine& index) {
  const std::string name = text_of(prefix_, buffer <= kNoBuffer ? "iota" : "at", fields_.size());
  const auto [entry, fresh] = fields_.try_emplace({buffer, index});
  Fields& found = entry->second;
  if (!fresh) return found;
  if (buffer <= kNoBuffer) {
    // Nested blocks may share their code, and only the first range of a matrix starts at zero.
    const bool is_zero = !parameters_.is_nested() && index.constant == 0;
    found.origin = is_zero ? "i64(0)" : parameters_.add_integer(name, index.constant);
  } else {
    const std::string_view pattern = buffers_[buffer].by_value ? "$" : "Stored<$>*";
    found.origin = parameters_.add_argument(name, fill_in(pattern, stored_type(buffer)), buffer,
                                            index.constant * bytes_of(buffers_[buffer].dtype));
  }
  for (const auto& [axis, stride] : index.terms) {
    found.strides[axis] =
        stride == 1 ? "1" : parameters_.add_integer(axis == kAxisK ? name + "_k" : text_of(name, "_", axis), stride);
  }
  return found;
}

std::string Printer::sum(BufferId buffer, const Affine& index, const Axes& except) {
  const Fields& found = fields(buffer, index);
  std::string text = found.origin;
  for (const auto& [axis, stride] : found.strides) {
    if (!except.contains(axis)) text += text_of(" + ", coordinate(axis), stride == "1" ? "" : " * " + stride);
  }
  return text;
}

std::string Printer::address(BufferId buffer, const Affine& index, const Axes& except) {
  return sum(buffer, index, except);
}

std::string Printer::stride(BufferId buffer, const Affine& index, Axis axis) {
  return index[axis] == 0 ? "0" : fields(buffer, index).strides.at(axis);
}

std::string Printer::extent(Axis axis) { return integer_parameter(text_of("extent", axis), program_.extents[axis]); }

std::string Printer::row_groups(BufferId ends, std::string_view tile_rows, std::string_view tiles_across) {
  const std::string first = address(ends, {});
  const std::string stride = integer_parameter("ends_stride", buffers_[ends].strides[0]);
  const std::string count = extent(lowering::kFirstBatch);
  return fill_in("RowGroups{$, $, int($), int($), int($), int($)}", first, stride, count, extent(lowering::kRow),
                 tile_rows, tiles_across);
}

std::string Printer::position(const Affine& index) { return sum(kNoBuffer, index, {}); }

std::string Printer::step(const Affine& index, Axis axis) { return stride(kNoBuffer, index, axis); }

void Printer::define(Code& code, ValueId id, const std::function<std::string(ValueId)>& access) {
  const Instruction& instruction = program_[id];
  const std::string operands = join(instruction.operands, ", ", name);
  std::string expression;
  if (instruction.opcode == Opcode::Constant) {
    expression = literal(instruction.value, instruction.type);
  } else if (instruction.opcode == Opcode::Size) {
    expression = fill_in("V<i64>($)", integer_parameter(text_of("size", id), instruction.index.constant));
  } else if (instruction.opcode == Opcode::Apply) {
    expression = fill_in("$($)", function(instruction), operands);
  } else if (instruction.opcode == Opcode::Convert) {
    expression = fill_in("convert<$>($)", type_name(instruction.through), operands);
  } else if (instruction.opcode == Opcode::Reinterpret) {
    expression = fill_in("from_bits<$>($)", type_name(instruction.through), operands);
  } else if (instruction.opcode == Opcode::NthValue || instruction.opcode == Opcode::NthPosition) {
    const Affine& nth = instruction.index;
    expression =
        fill_in("$($.$[$])", type(id), operands, instruction.opcode == Opcode::NthValue ? "values" : "positions",
                nth.is_constant() ? text_of(nth.constant) : position(nth));
  } else if (instruction.opcode == Opcode::Load && buffers_[instruction.buffer].by_value) {
    expression = fill_in("$($)", type(id), address(instruction.buffer, {}));
  } else {
    expression = access(id);
  }
  declare(code, id, expression);
}

void Printer::declare(Code& code, ValueId id, const std::string& expression) const {
  code.line("const $ $ = $;", type(id), name(id), expression);
}

std::string Printer::combiner(ValueId reduction) const {
  return fill_in("[](auto x, auto y) { return $; }", combine(reduction, "x", "y"));
}

void Printer::append_kernel(Code& source, const Code& body) const {
  source.line("namespace kernel {\n\n$$\n$\n$\n}  // namespace kernel\n", operation_templates(), outlined_functions(),
              parameters_.declaration(), body.text());
}

void Printer::decompose(Code& code, std::string_view type, std::string flat, const std::vector<Axis>& axes) {
  for (int i = length(axes) - 1; i > 0; --i) {
    const std::string radix = fill_in("$($)", type, extent(axes[i]));
    code.line("const $ $ = $ % $;", type, coordinate(axes[i]), flat, radix);
    flat += " / " + radix;
  }
  if (!axes.empty()) code.line("const $ $ = $;", type, coordinate(axes[0]), flat);
}

std::vector<Axis> first_axes(int count) {
  std::vector<Axis> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

void print_point(Code& code, Printer& printer, const lowering::LoopStage& stage,
                 const std::function<std::string(ValueId)>& access, const ReductionPrinter& print_reductions) {
  const Program& program = stage.program;
  const auto is_term = [&](ValueId id) {
    return !program.variance(id).empty() && *program.variance(id).rbegin() >= stage.rank;
  };
  // A level's reductions come first, and then what is computed from them.
  struct Level {
    std::map<std::pair<Axes, std::optional<ValueId>>, std::vector<ValueId>> loops;
    std::vector<ValueId> values;
  };
  std::map<int, Level> levels;
  std::vector<int> depths(program.value_count());
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& instruction = program[id];
    for (const ValueId operand : instruction.operands) depths[id] = std::max(depths[id], depths[operand]);
    if (instruction.opcode == Opcode::Reduce) {
      levels[++depths[id]].loops[{instruction.over, instruction.term_count()}].push_back(id);
    } else if (!is_term(id)) {
      levels[depths[id]].values.push_back(id);
    }
  }
  for (const auto& [depth, level] : levels) {
    for (const auto& loop : level.loops) {
      std::set<ValueId> needed;
      for (const ValueId id : loop.second) {
        code.line("$ $ = $;", printer.type(id), Printer::name(id), printer.identity(id));
        needed.insert(program[id].operands[0]);
      }
      for (auto term = needed.rbegin(); term != needed.rend(); ++term) {
        if (is_term(*term)) needed.insert(program[*term].operands.begin(), program[*term].operands.end());
      }
      print_reductions(loop.second, [&] {
        for (const ValueId term : needed) {
          if (is_term(term)) printer.define(code, term, access);
        }
      });
    }
    for (const ValueId id : level.values) printer.define(code, id, access);
  }
}

}  // namespace postlude::codegen
