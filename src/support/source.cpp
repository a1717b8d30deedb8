#include "support/source.hpp"

#include <algorithm>

#include "support/text.hpp"
#include "support/unicode.hpp"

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

std::string Source::located(std::string_view message, std::string_view where) const {
  const std::string_view whole = without_byte_order_mark(text);
  const std::string_view before = whole.substr(0, where.data() - whole.data());
  const std::string_view after = whole.substr(before.size());
  const std::string_view left = before.substr(before.find_last_of("\r\n") + 1);
  const std::string shown = printable(left.substr(left.size() - std::min(left.size(), kShownBytes)));
  std::string margin;
  for (std::string_view rest = shown; !rest.empty(); rest.remove_prefix(first_character(rest).bytes)) {
    margin += rest[0] == '\t' ? "\t" : first_character(rest).is_wide() ? "  " : " ";
  }
  return text_of(file.empty() ? "line " : printable(file) + ":", first_line + line_breaks_in(before), ": ",
                 printable(message.substr(0, kMessageBytes)), "\n", shown,
                 printable(after.substr(0, std::min(after.find_first_of("\r\n"), kShownBytes))), "\n", margin, "^");
}

}  // namespace postlude
