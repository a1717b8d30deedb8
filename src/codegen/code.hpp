#pragma once

#include <set>
#include <vector>

#include "support/text.hpp"

namespace postlude::codegen {

std::string fill_texts(std::string_view pattern, const std::vector<std::string>& texts);

/// Puts each argument in the place of the next `$`.
template <class... Arguments>
std::string fill_in(std::string_view pattern, const Arguments&... arguments) {
  return fill_texts(pattern, {text_of(arguments)...});
}

/// Generated source, indented as it is written.
class Code {
 public:
  template <class... Arguments>
  void line(std::string_view pattern, const Arguments&... arguments) {
    append(fill_in(pattern, arguments...));
  }

  /// A line that opens a block.
  template <class... Arguments>
  void open(std::string_view pattern, const Arguments&... arguments) {
    append(fill_in(pattern, arguments...) + (pattern.empty() ? "{" : " {"));
    ++depth_;
  }

  void close(std::string_view after_brace = "");
  void close_to(int depth);
  int depth() const { return depth_; }

  /// Adds whole lines at the current depth.
  void append(std::string_view lines);

  /// Pastes in a kernel header, and those that it includes, each once. Kernels thus include nothing when compiled.
  void include(std::string_view path);

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  int depth_ = 0;
  std::set<std::string_view> included_;
};

}  // namespace postlude::codegen
