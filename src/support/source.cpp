#include "support/source.hpp"

#include <algorithm>

#include "support/printable.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

constexpr std::size_t kShownBytes = 160;     // on each side of the caret
constexpr std::size_t kMessageBytes = 1000;  // it may quote a name of any length

int line_breaks_in(std::string_view text) {
  int count = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && !text.substr(i).starts_with("\r\n"))) ++count;
  }
  return count;
}

}  // namespace

std::string_view Source::body() const {
  return std::string_view(text).substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::string Source::located(std::string_view message, std::string_view where) const {
  const std::string_view before = body().substr(0, where.data() - body().data());
  const std::string_view after = body().substr(before.size());
  const std::string_view left = before.substr(before.find_last_of("\r\n") + 1);
  const std::string shown =
      printable(left.substr(character_boundary(left, left.size() - std::min(left.size(), kShownBytes))));
  std::string margin;
  for (const char byte : shown) {
    if (!is_continuation(byte)) margin += byte == '\t' ? '\t' : ' ';
  }
  return text_of(file.empty() ? "line " : printable(file) + ":", first_line + line_breaks_in(before), ": ",
                 printable(message, kMessageBytes), "\n", shown,
                 printable(after.substr(0, after.find_first_of("\r\n")), kShownBytes), "\n", margin, "^");
}

}  // namespace postlude
