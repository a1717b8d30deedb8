#pragma once

#include <charconv>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace postlude {

template <class... Pieces>
std::string text_of(const Pieces&... pieces) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // a user's locale must not put separators into generated numbers
  (text << ... << pieces);
  return text.str();
}

template <class Range, class ItemText>
std::string join(const Range& items, std::string_view separator, ItemText item_text) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += item_text(item);
    first = false;
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return text_of(item); });
}

/// The decimal number that is the whole of `text`, if it is in the type's range.
template <class Number>
std::optional<Number> number_from(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// Empty pieces are kept.
std::vector<std::string_view> split_at(std::string_view text, char separator);

/// The shortest decimal that reads back as exactly `value`. A finite one always has a point or an exponent.
std::string real_to_string(double value);

/// 32 hexadecimal digits. It spreads well, but is no defence against someone who seeks a collision.
std::string digest(std::string_view bytes);

}  // namespace postlude
