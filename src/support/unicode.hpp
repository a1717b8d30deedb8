#pragma once

#include <string>
#include <string_view>

namespace postlude {

/// One character of UTF-8. A byte that starts none stands alone, as U+FFFD.
struct Character {
  char32_t code;
  std::size_t bytes;

  /// Whether it may be part of a name. Beyond ASCII, all may but the common spaces, punctuation and symbols.
  bool is_word() const;
  /// Whether a terminal gives it two columns.
  bool is_wide() const;
};

/// `text` must not be empty.
Character first_character(std::string_view text);

/// Valid UTF-8 on one line, with U+FFFD for each stray byte and each control character but a tab.
std::string printable(std::string_view text);

std::string_view without_byte_order_mark(std::string_view text);

}  // namespace postlude
