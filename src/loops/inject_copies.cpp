#include "loops/match_copy.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

struct Injector {
  std::string_view pragma;
  const Lower& lower;
  Injection result;

  Statement visit(const Statement& statement) {
    if (statement->kind == StatementKind::Pragma && statement->name == pragma) {
      const int number = length(result.copies) + length(result.declined) + 1;
      const std::variant<Match, std::string> found = match_copy(result.program, statement->body[0]);
      const Match* match = std::get_if<Match>(&found);
      if (match != nullptr) {
        if (const std::optional<Statement> lowered = lower ? lower(match->copy) : intrinsic(match->copy)) {
          result.copies.push_back(match->copy);
          return *lowered;
        }
      }
      result.declined.push_back(text_of(
          "Nest ", number,
          " is left as it was: ", match != nullptr ? "the callback declined it" : std::get<std::string>(found), "."));
    }
    detail::StatementNode node = *statement.operator->();
    for (Statement& inner : node.body) inner = visit(inner);
    return make_statement(std::move(node));
  }
};

}  // namespace

Statement intrinsic(const Copy& copy, std::string_view name) {
  if (name.find_first_of("\"\\\r\n") != std::string_view::npos) {
    throw ArgumentError("an intrinsic's name cannot hold a double quote, a backslash or a line break");
  }
  return make_statement({.kind = StatementKind::Intrinsic, .name = std::string(name), .copy = copy});
}

Injection inject_copies(const Program& program, std::string_view pragma, const Lower& lower) {
  Injector injector{pragma, lower, {program, {}, {}}};
  const Statement body = injector.visit(program->body);
  injector.result.program = make_program({program->name, program->parameters, body});
  verify(injector.result.program);  // the callback's statements may name anything
  return injector.result;
}

}  // namespace postlude::loops
