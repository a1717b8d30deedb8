#include "ir/shape.hpp"
#include "loops/nodes.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

using Binding = std::variant<TensorView, int64_t, double, Function>;

Typed integer_value(int64_t x) { return {ir::Scalar::of_integer(x), DType::Int64}; }

class Interpreter {
 public:
  Interpreter(const Program& program, const std::map<std::string, Binding>& arguments) : arguments_(arguments) {
    for (const auto& [name, argument] : arguments) {
      if (program->find(name) == nullptr && !std::holds_alternative<Function>(argument)) {
        throw ArgumentError(text_of(program->name, " has no parameter named ", name));
      }
    }
    for (const Parameter& parameter : program->parameters) {
      if (!arguments.contains(parameter.name))
        throw ArgumentError(text_of(program->name, " needs a value for ", parameter.name));
      if (!parameter.size) bind_number(parameter);
    }
    for (const Parameter& parameter : program->parameters) {
      if (parameter.size) bind_buffer(parameter, integer(*parameter.size));
    }
  }

  void execute(const Statement& statement) {
    const std::vector<Expression>& operands = statement->operands;
    switch (statement->kind) {
      case StatementKind::Block:
      case StatementKind::Pragma:
        for (const Statement& inner : statement->body) execute(inner);
        break;
      case StatementKind::For:
        for (int64_t i = integer(operands[0]), end = integer(operands[1]); i < end; ++i) {
          variables_[statement->name] = integer_value(i);
          execute(statement->body[0]);
        }
        break;
      case StatementKind::If:
        if (const int arm = value(operands[0]).is_true() ? 0 : 1; arm < length(statement->body))
          execute(statement->body[arm]);
        break;
      case StatementKind::Store: write(statement->name, integer(operands[0]), value(operands[1])); break;
      case StatementKind::Intrinsic: copy(statement->copy.value()); break;
      case StatementKind::Call: call(statement); break;
    }
  }

 private:
  void bind_number(const Parameter& parameter) {
    const Binding& argument = arguments_.at(parameter.name);
    const auto* whole = std::get_if<int64_t>(&argument);
    const auto* real = std::get_if<double>(&argument);
    if (whole == nullptr && (real == nullptr || !ir::is_floating(parameter.dtype))) {
      throw ArgumentError(
          text_of(parameter.name, " must be ", ir::is_floating(parameter.dtype) ? "a number" : "an integer"));
    }
    const Typed given = whole != nullptr ? integer_value(*whole) : Typed{ir::Scalar::of_real(*real), DType::Float64};
    variables_[parameter.name] = {given.as(parameter.dtype), parameter.dtype};
  }

  void bind_buffer(const Parameter& parameter, int64_t size) {
    const auto* view = std::get_if<TensorView>(&arguments_.at(parameter.name));
    bool fits = view != nullptr && view->dtype == parameter.dtype && ir::element_count(view->shape) == size &&
                view->device == Device{} && (view->data != nullptr || size == 0) &&
                (view->strides.empty() || view->strides.size() == view->shape.size());
    for (int dim = 0; fits && size > 0 && dim < length(view->strides); ++dim) {
      fits = view->shape[dim] == 1 || view->strides[dim] == ir::contiguous_strides(view->shape)[dim];
    }
    if (!fits) {
      throw ArgumentError(text_of(parameter.name, " must be a contiguous host array of ", size, " ",
                                  ir::name_of(parameter.dtype), " elements"));
    }
    buffers_[parameter.name] = {view->data, view->dtype, {size}};
  }

  std::pair<void*, DType> element(const std::string& name, int64_t index) const {
    const auto buffer = buffers_.find(name);
    const int64_t size = buffer == buffers_.end() ? 0 : buffer->second.shape[0];
    if (index < 0 || index >= size)
      throw ArgumentError(text_of(name, "[", index, "] is out of bounds: ", name, " has ", size, " elements"));
    return {static_cast<std::byte*>(buffer->second.data) + index * ir::bytes_of(buffer->second.dtype),
            buffer->second.dtype};
  }

  Typed read(const std::string& name, int64_t index) const {
    const auto [address, dtype] = element(name, index);
    return {ir::read_scalar(address, dtype), dtype};
  }

  void write(const std::string& name, int64_t index, Typed x) const {
    const auto [address, dtype] = element(name, index);
    ir::write_scalar(address, dtype, x.as(dtype));
  }

  Typed value(const Expression& expression) const {
    const std::vector<Expression>& operands = expression->operands;
    switch (expression->kind) {
      case ExpressionKind::Constant: return {expression->value, expression->dtype};
      case ExpressionKind::Variable: return variables_.at(expression->name);
      case ExpressionKind::Load: return read(expression->name, integer(operands[0]));
      case ExpressionKind::Cast: return {value(operands[0]).as(expression->dtype), expression->dtype};
      case ExpressionKind::Not: return integer_value(value(operands[0]).is_true() ? 0 : 1);
      case ExpressionKind::Select: return value(operands[value(operands[0]).is_true() ? 1 : 2]);
      case ExpressionKind::Binary: break;
    }
    const Typed left = value(operands[0]);
    const bool decided = expression->op == (left.is_true() ? ir::Op::Or : ir::Op::And);
    return evaluate(expression->op, left, decided ? left : value(operands[1]));
  }

  int64_t integer(const Expression& expression) const {
    const Typed x = value(expression);
    if (ir::is_floating(x.dtype))
      throw ArgumentError(text_of(expression.str(), " is an index or an extent, but is not an integer"));
    return x.value.integer();
  }

  Shape integers(const std::vector<Expression>& expressions) const {
    Shape result;
    for (const Expression& expression : expressions) result.push_back(integer(expression));
    return result;
  }

  // From the descriptor alone, and in loop order.
  void copy(const Copy& copy) const {
    const Shape shape = integers(copy.destination.shape);
    const Shape inside = integers(copy.source.shape);
    const Shape before = integers(copy.pad_before);
    const Shape after = integers(copy.pad_after);
    const Shape strides = integers(copy.source.strides);
    for (int dim = 0; dim < length(shape); ++dim) {
      if (std::min({before[dim], inside[dim], after[dim]}) < 0 ||
          Int128{before[dim]} + inside[dim] + after[dim] != shape[dim]) {
        throw ArgumentError(
            "an intrinsic's destination must be as long as its source and both pads, none of them negative");
      }
    }
    const Typed pad = value(copy.pad_value);
    const Shape positions = ir::contiguous_strides(shape).values();
    const int64_t origin = integer(copy.source.offset);
    int64_t position = 0;
    ir::for_each_offset(shape, integers(copy.destination.strides), integer(copy.destination.offset), [&](int64_t to) {
      int64_t from = origin;
      bool padding = false;
      for (int dim = 0; dim < length(shape); ++dim) {
        const int64_t index = position / positions[dim] % shape[dim] - before[dim];
        padding = padding || index < 0 || index >= inside[dim];
        from += index * strides[dim];
      }
      ++position;
      write(copy.destination.buffer, to, padding ? pad : read(copy.source.buffer, from));
    });
  }

  void call(const Statement& statement) const {
    const auto bound = arguments_.find(statement->name);
    const Function* function = bound == arguments_.end() ? nullptr : std::get_if<Function>(&bound->second);
    if (function == nullptr)
      throw ArgumentError(text_of("the program calls ", statement->name, "; pass a function of that name"));
    std::vector<std::variant<int64_t, double, std::string>> values;
    for (const Expression& operand : statement->operands) {
      if (operand->kind == ExpressionKind::Variable && buffers_.contains(operand->name)) {
        values.emplace_back(operand->name);
      } else if (const Typed x = value(operand); ir::is_floating(x.dtype)) {
        values.emplace_back(x.value.real());
      } else {
        values.emplace_back(x.value.integer());
      }
    }
    (*function)(values);
  }

  const std::map<std::string, Binding>& arguments_;
  std::map<std::string, Typed> variables_;
  std::map<std::string, TensorView> buffers_;
};

}  // namespace

void Program::run(const std::map<std::string, Binding>& arguments) const {
  Interpreter(*this, arguments).execute((*this)->body);
}

}  // namespace postlude::loops
