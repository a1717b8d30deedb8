#include "loops/nodes.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program) {}

  void run() {
    for (const Parameter& parameter : program_->parameters) {
      if (program_->find(parameter.name) != &parameter)
        throw UnsupportedError(text_of("two parameters are named ", parameter.name));
    }
    for (const Parameter& parameter : program_->parameters) {
      if (parameter.size) check(*parameter.size);
    }
    check(program_->body);
  }

 private:
  const Parameter& buffer(const std::string& name) const {
    const Parameter* parameter = program_->find(name);
    if (parameter == nullptr || !parameter->size)
      throw UnsupportedError(text_of(name, " is not a buffer of ", program_->name));
    return *parameter;
  }

  void check(const Expression& expression) const {
    if (expression->kind == ExpressionKind::Load) buffer(expression->name);
    if (expression->kind == ExpressionKind::Variable && !contains(loops_, expression->name)) {
      const Parameter* parameter = program_->find(expression->name);
      if (parameter == nullptr) throw UnsupportedError(text_of(expression->name, " is not defined"));
      if (parameter->size) throw UnsupportedError(text_of(expression->name, " is a buffer, and needs an index"));
    }
    check_all(expression->operands);
  }

  void check_all(const std::vector<Expression>& expressions) const {
    for (const Expression& expression : expressions) check(expression);
  }

  void check(const Copy& copy) const {
    const std::size_t rank = copy.pad_before.size();
    for (const Region* region : {&copy.source, &copy.destination}) {
      if (buffer(region->buffer).dtype != region->dtype) {
        throw UnsupportedError(
            text_of("an intrinsic takes ", region->buffer, " for ", ir::name_of(region->dtype), ", which it is not"));
      }
      if (region->shape.size() != rank || region->strides.size() != rank || copy.pad_after.size() != rank) {
        throw UnsupportedError("an intrinsic's shapes, strides and pads must all have one rank");
      }
      check(region->offset);
      check_all(region->shape);
      check_all(region->strides);
    }
    check_all(copy.pad_before);
    check_all(copy.pad_after);
    check(copy.pad_value);
  }

  void check(const Statement& statement) {
    for (const Expression& operand : statement->operands) {
      const bool may_be_buffer = statement->kind == StatementKind::Call && operand->kind == ExpressionKind::Variable;
      if (!may_be_buffer || program_->find(operand->name) == nullptr) check(operand);
    }
    if (statement->kind == StatementKind::Store) buffer(statement->name);
    if (statement->copy) check(*statement->copy);
    const bool binds = statement->kind == StatementKind::For;
    if (binds && (contains(loops_, statement->name) || program_->find(statement->name) != nullptr)) {
      throw UnsupportedError(text_of("the loop variable ", statement->name, " hides another name"));
    }
    if (binds) loops_.push_back(statement->name);
    for (const Statement& inner : statement->body) check(inner);
    if (binds) loops_.pop_back();
  }

  const Program& program_;
  std::vector<std::string> loops_;
};

}  // namespace

void verify(const Program& program) { Verifier(program).run(); }

}  // namespace postlude::loops
