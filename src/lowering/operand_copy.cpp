#include "lowering/operand_copy.hpp"

#include "loops/match_copy.hpp"
#include "loops/size_variables.hpp"
#include "lowering/axes.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;
using loops::Expression;
using loops::literal;

// An expression is a tree, so it can be exponentially larger than its program. No copy is nearly this long.
constexpr int kMaxInstructions = 24;

const char* const kComputed = "it is computed";

class NestWriter {
 public:
  /// `dims` says which dimension of the operand each axis of the program runs along.
  NestWriter(const Lowering& lowering, const Program& program, std::map<Axis, int> dims)
      : lowering_(lowering), program_(program), dims_(std::move(dims)) {}

  loops::Program write(const Node& operand) {
    const Store& store = program_.stores[0];
    parameters_ = {{"operand", operand.dtype, literal(0)}};
    loops::Statement nest = loops::make_statement(
        {loops::StatementKind::Store, "operand", {affine(store.address), expression(store.value)}});
    for (int dim = length(operand.shape) - 1; dim >= 0; --dim) {
      nest = loops::make_statement(
          {loops::StatementKind::For, text_of("i", dim), {literal(0), sizes_(operand.shape[dim])}, {nest}});
    }
    return loops::make_program({"copy", sizes_.with_parameters(parameters_), nest});
  }

  BufferId buffer_named(const std::string& name) const { return buffers_.at(name); }

  Sizes sizes_in(const std::vector<Expression>& expressions) const {
    Sizes found;
    for (const Expression& expression : expressions) {
      const std::optional<Size> size = sizes_.size_of(expression);
      if (!size) throw Unfusable{kComputed};
      found.push_back(*size);
    }
    return found;
  }

 private:
  Expression affine(const Affine& index) {
    Expression sum = sizes_(index.constant);
    for (const auto& [axis, step] : index.terms)
      sum = sum + loops::variable(text_of("i", dims_.at(axis))) * sizes_(step);
    return sum;
  }

  Expression load(const Instruction& instruction) {
    const Buffer& buffer = lowering_.buffers[instruction.buffer];
    if (buffer.by_value) throw Unfusable{kComputed};
    if (!instruction.operands.empty()) throw Unfusable{"its elements are gathered, or are not evenly spaced"};
    const std::string name = text_of("buffer", instruction.buffer);
    if (buffers_.emplace(name, instruction.buffer).second) parameters_.push_back({name, buffer.dtype, literal(0)});
    return loops::load(name, affine(instruction.index));
  }

  Expression expression(ValueId id) {
    const Instruction& instruction = program_[id];
    const auto operand = [&](int position) { return expression(instruction.operands[position]); };
    switch (instruction.opcode) {
      case Opcode::Load: return load(instruction);
      case Opcode::Size:
      case Opcode::Iota: return affine(instruction.index);
      case Opcode::Convert: return loops::cast(instruction.through, operand(0));
      case Opcode::Constant:
        return loops::make({.kind = loops::ExpressionKind::Constant,
                            .dtype = is_floating(instruction.type) ? instruction.type : DType::Int64,
                            .value = instruction.value});
      case Opcode::Apply:
        if (instruction.op == Op::Where) return loops::choose(operand(0), operand(1), operand(2));
        if (is_exact_in_nest(instruction)) return loops::arithmetic(instruction.op, operand(0), operand(1));
        [[fallthrough]];
      default: throw Unfusable{kComputed};
    }
  }

  // A nest's integers have 64 bits, and its `and` and `or` are logical.
  bool is_exact_in_nest(const Instruction& instruction) const {
    const DType type = program_[instruction.operands[0]].type;
    const bool is_logical = instruction.op == Op::And || instruction.op == Op::Or;
    return std::ranges::count(loops::binary_operators(), instruction.op, &loops::BinaryOperator::op) > 0 &&
           type == (is_logical ? DType::Bool : DType::Int64);
  }

  const Lowering& lowering_;
  const Program& program_;
  std::map<Axis, int> dims_;
  std::vector<loops::Parameter> parameters_;
  std::map<std::string, BufferId> buffers_;
  loops::SizeVariables sizes_;
};

OperandCopy match(Lowering& lowering, NodeId operand) {
  const Node& node = lowering.graph[operand];
  Scalariser scalariser(lowering, Scalariser::Mode::Copy);
  scalariser.read_rounded_source(operand);
  Point point = scalariser.sweep(node.shape);
  const ValueId value = scalariser.value_at(operand, point);
  Indexer& indexer = scalariser.indexer();
  scalariser.program().stores = {
      {0, indexer.dot(point, contiguous_strides(node.shape)).affine, value, indexer.axes_of(point)}};

  // A reshape may have split a dimension into several axes, which must be one again for it to have one stride.
  point = indexer.resolve(point);
  std::vector<Affine*> positions;
  for (Index& index : point) positions.push_back(&index.affine);
  const Program program = merge_axes(scalariser.finish(), positions);
  if (program.value_count() > kMaxInstructions) throw Unfusable{kComputed};
  std::map<Axis, int> dims;
  for (int dim = 0; dim < length(point); ++dim) {
    if (point[dim].affine.terms.size() > 1) throw Unfusable{"its elements are not evenly spaced"};
    for (const Axis axis : point[dim].affine.axes()) dims[axis] = dim;
  }

  NestWriter writer(lowering, program, dims);
  const loops::Program nest = writer.write(node);
  const auto found = loops::match_copy(nest, nest->body);
  if (const auto* reason = std::get_if<std::string>(&found)) throw Unfusable{*reason};
  const loops::Copy& copy = std::get<loops::Match>(found).copy;
  OperandCopy result{writer.buffer_named(copy.source.buffer), writer.sizes_in({copy.source.offset})[0],
                     writer.sizes_in(copy.source.strides), writer.sizes_in(copy.source.shape)};
  const bool pads_with_zeros =
      copy.pad_value->kind == loops::ExpressionKind::Constant && copy.pad_value->value.bits == 0;
  if (writer.sizes_in(copy.pad_before) != Sizes(node.shape.size()) || contains(result.stored, 0) ||
      (result.stored != node.shape && !pads_with_zeros)) {
    throw Unfusable{"it is padded other than with zeros at its ends"};
  }
  return result;
}

}  // namespace

std::variant<OperandCopy, std::string> as_copy(Lowering& lowering, NodeId operand) try {
  return match(lowering, operand);
} catch (const Unfusable& obstacle) {
  return obstacle.reason;
}

}  // namespace postlude::lowering
