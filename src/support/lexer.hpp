#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace postlude {

constexpr std::size_t kMaxTextBytes = 1 << 20;
constexpr int kMaxNesting = 200;

struct Token {
  enum class Kind : std::uint8_t { Name, Number, String, Symbol, Newline, Indent, Dedent, End };

  Kind kind;
  std::string_view text;  // a view of the source; a string's is without its quotes
};

/// Splits text with Python's layout into tokens, and walks over them for a parser. The text must outlive it.
class Lexer {
 public:
  explicit Lexer(std::string_view source);

  const Token& peek(int ahead = 0) const;
  Token next();
  /// Whether the next token is this keyword or symbol.
  bool at(std::string_view text) const;
  bool accept(std::string_view text);
  bool accept(Token::Kind kind);
  void require(std::string_view text);
  std::string_view require(Token::Kind kind, std::string_view what);

  /// Throws an UnsupportedError that shows the line, with a caret under `where`.
  [[noreturn]] void fail(std::string_view message, std::string_view where) const;
  [[noreturn]] void fail(std::string_view message) const { fail(message, peek().text); }

 private:
  void start_line(std::string_view indent, std::vector<std::string_view>& indents);
  Token scan(std::string_view rest) const;

  std::string_view source_;
  std::vector<Token> tokens_;
  std::size_t position_ = 0;
};

}  // namespace postlude
