#include "support/lexer.hpp"

#include <array>

#include "postlude/error.hpp"
#include "support/numeric.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

using Kind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c & 0x80) != 0;
}

std::string_view span_of(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_first_not_of(characters));
}

std::string_view rest_of_line(std::string_view text) { return text.substr(0, text.find_first_of("\r\n")); }

}  // namespace

Lexer::Lexer(std::string_view source) : source_(source) {
  if (source.size() > kMaxTextBytes) throw UnsupportedError("the text is past the limit of 1 MiB");
  if (source_.starts_with("\xEF\xBB\xBF")) source_.remove_prefix(3);
  std::vector<std::string_view> indents;
  std::string_view rest = source_;
  int open_brackets = 0;
  bool line_open = false;
  while (true) {
    const std::string_view space = span_of(rest, " \t\f");
    rest.remove_prefix(space.size());
    if (rest.starts_with('#')) rest.remove_prefix(rest_of_line(rest).size());
    if (rest.empty()) break;
    if (rest.starts_with("\\\n") || rest.starts_with("\\\r\n")) {
      rest.remove_prefix(rest.find('\n') + 1);
    } else if (rest_of_line(rest.substr(0, 1)).empty()) {
      if (line_open && open_brackets == 0) tokens_.push_back({Kind::Newline, rest.substr(0, 0)});
      line_open = line_open && open_brackets > 0;
      rest.remove_prefix(1);
    } else {
      if (!line_open) start_line(space, indents);
      line_open = true;
      const Token token = tokens_.emplace_back(scan(rest));
      rest.remove_prefix(token.text.size() + (token.kind == Kind::String ? 2 : 0));
      if (token.kind != Kind::Symbol) continue;
      if (token.text == "(" || token.text == "[") ++open_brackets;
      if (token.text == ")" || token.text == "]") open_brackets = std::max(open_brackets - 1, 0);
    }
  }
  if (line_open) tokens_.push_back({Kind::Newline, rest});
  for (int open = length(indents); open > 1; --open) tokens_.push_back({Kind::Dedent, rest});
  tokens_.push_back({Kind::End, rest});
}

// The first line's indentation is the margin, so that text may be written inside an indented string.
void Lexer::start_line(std::string_view indent, std::vector<std::string_view>& indents) {
  const std::string_view here = source_.substr(indent.data() + indent.size() - source_.data(), 0);
  if (indents.empty() || (indent != indents.back() && indent.starts_with(indents.back()))) {
    if (!indents.empty()) tokens_.push_back({Kind::Indent, here});
    indents.push_back(indent);
  }
  if (!contains(indents, indent)) fail("this line's indentation matches no outer one", here);
  for (; indents.back() != indent; indents.pop_back()) tokens_.push_back({Kind::Dedent, here});
}

Token Lexer::scan(std::string_view rest) const {
  const bool number = is_digit(rest[0]) || (rest.size() > 1 && rest[0] == '.' && is_digit(rest[1]));
  if (number || is_word(rest[0])) {
    const auto continues = [&](std::size_t i) {
      const bool exponent_sign = (rest[i] == '+' || rest[i] == '-') && (rest[i - 1] == 'e' || rest[i - 1] == 'E');
      return is_word(rest[i]) || (number && (rest[i] == '.' || exponent_sign));
    };
    std::size_t size = 1;
    while (size < rest.size() && continues(size)) ++size;
    return {number ? Kind::Number : Kind::Name, rest.substr(0, size)};
  }
  if (rest[0] == '"' || rest[0] == '\'') {
    const std::size_t end = rest.find_first_of(std::string{rest[0]} + "\r\n\\", 1);
    if (end == std::string_view::npos || rest[end] != rest[0])
      fail("a string ends on its own line, and has no backslash", rest);
    return {Kind::String, rest.substr(1, end - 1)};
  }
  constexpr std::array<std::string_view, 5> kPairs = {"<=", ">=", "==", "!=", "//"};
  return {Kind::Symbol, rest.substr(0, contains(kPairs, rest.substr(0, 2)) ? 2 : 1)};
}

const Token& Lexer::peek(int ahead) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

Token Lexer::next() {
  const Token token = peek();
  ++position_;
  return token;
}

bool Lexer::at(std::string_view text) const { return peek().kind != Kind::String && peek().text == text; }

bool Lexer::accept(std::string_view text) {
  const bool found = at(text);
  if (found) next();
  return found;
}

bool Lexer::accept(Kind kind) {
  const bool found = peek().kind == kind;
  if (found) next();
  return found;
}

void Lexer::require(std::string_view text) {
  if (!accept(text)) fail(text_of("expected '", text, "'"));
}

std::string_view Lexer::require(Kind kind, std::string_view what) {
  if (peek().kind != kind) fail(text_of("expected ", what));
  return next().text;
}

void Lexer::fail(std::string_view message, std::string_view where) const {
  const std::string_view before = source_.substr(0, where.data() - source_.data());
  const std::size_t line_start = before.find_last_of("\r\n") + 1;
  std::string margin;
  for (const char c : before.substr(line_start)) {
    const bool starts_character = (c & 0xC0) != 0x80;
    if (starts_character) margin += c == '\t' ? '\t' : ' ';
  }
  throw UnsupportedError(text_of("line ", std::ranges::count(before, '\n') + 1, ": ", message, "\n",
                                 rest_of_line(source_.substr(line_start)), "\n", margin, "^"));
}

}  // namespace postlude
