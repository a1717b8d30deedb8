#include "support/printable.hpp"

#include <iomanip>

#include "support/text.hpp"

namespace postlude {

std::size_t character_boundary(std::string_view text, std::size_t at) {
  if (at >= text.size()) return text.size();
  while (at > 0 && is_continuation(text[at])) --at;
  return at;
}

std::string printable(std::string_view text, std::size_t most_bytes) {
  text = text.substr(0, character_boundary(text, most_bytes));
  std::string shown;
  for (std::size_t at = 0; at < text.size(); ++at) {
    // The controls U+0080 to U+009F take two bytes, the second of which is the code.
    const bool is_upper_control = text[at] == '\xC2' && at + 1 < text.size() && (text[at + 1] & 0xE0) == 0x80;
    const int code = static_cast<unsigned char>(text[is_upper_control ? ++at : at]);
    if (is_upper_control || (code < ' ' && code != '\t') || code == 0x7F) {
      shown += text_of("\\x", std::hex, std::setfill('0'), std::setw(2), code);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

}  // namespace postlude
