#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/source.hpp"

namespace postlude {

constexpr std::size_t kMaxTextBytes = 1 << 20;
constexpr int kMaxNesting = 200;

struct Token {
  /// A `String` is a literal whose value is exactly the text between its quotes. A literal with a prefix, an escape or
  /// triple quotes is `Prose`.
  enum class Kind : std::uint8_t { Name, Number, String, Prose, Symbol, Newline, Indent, Dedent, End };

  Kind kind;
  std::string_view text;  // a view of the source; a String's is without its quotes

  /// 1 for an opening bracket of any shape, -1 for a closing one, and otherwise 0.
  int opened_brackets() const;
};

/// Splits text with Python's layout into tokens, and walks over them for a parser. The source must outlive it.
class Lexer {
 public:
  explicit Lexer(const Source& source);

  const Token& peek(int ahead = 0) const;
  Token next();
  /// Whether the next token, or one further ahead, is this keyword or symbol.
  bool at(std::string_view text, int ahead = 0) const;
  bool accept(std::string_view text);
  bool accept(Token::Kind kind);
  void require(std::string_view text);
  std::string_view require(Token::Kind kind, std::string_view what);

  /// Throws an UnsupportedError that shows the line, with a caret under `where`.
  [[noreturn]] void fail(std::string_view message, std::string_view where) const;
  [[noreturn]] void fail(std::string_view message) const { fail(message, peek().text); }

  /// Runs a parser's rule one level deeper, and refuses to go past the limit.
  template <class Parse>
  auto nested(Parse parse) {
    if (++depth_ > kMaxNesting) fail("this is past the limit of nesting " + std::to_string(kMaxNesting));
    auto result = parse();
    --depth_;
    return result;
  }

 private:
  void start_line(std::string_view indent, std::vector<std::string_view>& indents);
  Token scan(std::string_view rest) const;
  Token scan_string(std::string_view rest, std::size_t prefix) const;

  const Source& source_;
  std::vector<Token> tokens_;
  std::size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace postlude
