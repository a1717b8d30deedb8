#include "support/lexer.hpp"

#include <array>

#include "postlude/error.hpp"
#include "support/numeric.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

using Kind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_quote(char c) { return c == '"' || c == '\''; }

std::string_view span_of(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_first_not_of(characters));
}

std::string_view rest_of_line(std::string_view text) { return text.substr(0, text.find_first_of("\r\n")); }

std::size_t line_break_bytes(std::string_view text) {
  return text.starts_with("\r\n") ? 2 : text.starts_with('\r') || text.starts_with('\n') ? 1 : 0;
}

// Every byte beyond ASCII counts as a letter.
bool is_in_word(char c) {
  return (c & 0x80) != 0 || is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

std::size_t word_bytes(std::string_view text) { return std::ranges::find_if_not(text, is_in_word) - text.begin(); }

// Letters that touch a number are part of its token, so that the parser refuses `2j` as a whole.
std::size_t number_bytes(std::string_view text) {
  const bool decimal = !text.starts_with("0x") && !text.starts_with("0X");
  std::size_t size = word_bytes(text);
  while (size < text.size()) {
    const bool after_exponent = decimal && size > 0 && (text[size - 1] == 'e' || text[size - 1] == 'E');
    if (text[size] != '.' && !(after_exponent && (text[size] == '+' || text[size] == '-'))) break;
    size += 1 + word_bytes(text.substr(size + 1));
  }
  return size;
}

// Longest first, so that `**=` is not read as `**`.
constexpr auto kLongSymbols =
    std::to_array<std::string_view>({"**=", "//=", "<<=", ">>=", "...", "**", "//", "<<", ">>", "<=", ">=", "==",
                                     "!=",  "->",  ":=",  "+=",  "-=",  "*=", "/=", "%=", "&=", "|=", "^=", "@="});

}  // namespace

int Token::opened_brackets() const {
  if (kind != Kind::Symbol) return 0;
  return text == "(" || text == "[" || text == "{" ? 1 : text == ")" || text == "]" || text == "}" ? -1 : 0;
}

Lexer::Lexer(const Source& source) : source_(source) {
  if (source.text.size() > kMaxTextBytes) throw UnsupportedError("the text is past the limit of 1 MiB");
  std::string_view rest = source.body();
  std::vector<std::string_view> indents;
  std::string_view end = rest.substr(0, 0);  // of the last token, so that an error there shows a line with text on it
  int open_brackets = 0;
  bool line_open = false;
  while (true) {
    const std::string_view space = span_of(rest, " \t\f");
    rest.remove_prefix(space.size());
    if (rest.starts_with('#')) rest.remove_prefix(rest_of_line(rest).size());
    if (rest.empty()) break;
    if (rest.starts_with('\\') && line_break_bytes(rest.substr(1)) > 0) {
      rest.remove_prefix(1 + line_break_bytes(rest.substr(1)));
    } else if (line_break_bytes(rest) > 0) {
      if (line_open && open_brackets == 0) tokens_.push_back({Kind::Newline, end});
      line_open = line_open && open_brackets > 0;
      rest.remove_prefix(line_break_bytes(rest));
    } else {
      if (!line_open) start_line(space, indents);
      line_open = true;
      const Token token = tokens_.emplace_back(scan(rest));
      rest.remove_prefix(token.text.size() + (token.kind == Kind::String ? 2 : 0));
      open_brackets = std::max(open_brackets + token.opened_brackets(), 0);
      end = rest.substr(0, 0);
    }
  }
  if (line_open) tokens_.push_back({Kind::Newline, end});
  for (int open = length(indents); open > 1; --open) tokens_.push_back({Kind::Dedent, end});
  tokens_.push_back({Kind::End, end});
}

// The first line's indentation is the margin, so that text may be written inside an indented string.
void Lexer::start_line(std::string_view indent, std::vector<std::string_view>& indents) {
  const std::string_view here = indent.substr(indent.size());
  if (indents.empty() || (indent != indents.back() && indent.starts_with(indents.back()))) {
    if (!indents.empty()) tokens_.push_back({Kind::Indent, here});
    indents.push_back(indent);
  }
  if (!contains(indents, indent)) fail("this line's indentation matches no outer one", here);
  for (; indents.back() != indent; indents.pop_back()) tokens_.push_back({Kind::Dedent, here});
}

Token Lexer::scan(std::string_view rest) const {
  if (is_digit(rest[0]) || (rest.size() > 1 && rest[0] == '.' && is_digit(rest[1])))
    return {Kind::Number, rest.substr(0, number_bytes(rest))};
  const std::string_view word = rest.substr(0, word_bytes(rest));
  const bool is_prefix = word.size() <= 2 && span_of(word, "rRuUbB") == word;
  if (is_prefix && word.size() < rest.size() && is_quote(rest[word.size()])) return scan_string(rest, word.size());
  if (!word.empty()) return {Kind::Name, word};
  for (const std::string_view symbol : kLongSymbols) {
    if (rest.starts_with(symbol)) return {Kind::Symbol, rest.substr(0, symbol.size())};
  }
  if (rest[0] < ' ' || rest[0] > '~')
    fail(text_of("the character ", rest[0], " can stand only in a comment or a string"), rest);
  return {Kind::Symbol, rest.substr(0, 1)};
}

Token Lexer::scan_string(std::string_view rest, std::size_t prefix) const {
  const bool triple = rest.substr(prefix).starts_with(std::string(3, rest[prefix]));
  const std::string_view quotes = rest.substr(prefix, triple ? 3 : 1);
  bool plain = prefix == 0 && !triple;
  for (std::size_t at = prefix + quotes.size(); at < rest.size(); ++at) {
    if (rest.substr(at).starts_with(quotes)) {
      return plain ? Token{Kind::String, rest.substr(1, at - 1)}
                   : Token{Kind::Prose, rest.substr(0, at + quotes.size())};
    }
    if (!triple && line_break_bytes(rest.substr(at)) > 0) break;
    if (rest[at] != '\\') continue;
    plain = false;
    at += std::max<std::size_t>(line_break_bytes(rest.substr(at + 1)), 1);
  }
  fail("this string is never closed", rest);
}

const Token& Lexer::peek(int ahead) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

Token Lexer::next() {
  const Token token = peek();
  ++position_;
  return token;
}

bool Lexer::at(std::string_view text, int ahead) const {
  return peek(ahead).kind != Kind::String && peek(ahead).text == text;
}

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
  throw UnsupportedError(source_.located(message, where));
}

}  // namespace postlude
