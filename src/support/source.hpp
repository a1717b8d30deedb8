#pragma once

#include <string>
#include <string_view>

namespace postlude {

/// Text that a user wrote, and where it came from.
struct Source {
  std::string text;
  std::string file{};  // empty if there is none to name
  int first_line = 1;

  /// The text, without the byte-order mark that it may start with.
  std::string_view body() const;
  /// `message` after the file and line of `where`, which is a view of the text, and then that line and a caret.
  std::string located(std::string_view message, std::string_view where) const;
};

}  // namespace postlude
