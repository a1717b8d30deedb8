#include "support/unicode.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>

namespace postlude {
namespace {

constexpr Character kStray = {0xFFFD, 1};

bool in_any(char32_t code, std::initializer_list<std::array<char32_t, 2>> ranges) {
  return std::ranges::any_of(ranges, [&](const auto& range) { return code >= range[0] && code <= range[1]; });
}

}  // namespace

bool Character::is_word() const {
  if (code < 0xC0) return in_any(code, {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0xB5, 0xB5}});
  return !in_any(code, {{0xD7, 0xD7},
                        {0xF7, 0xF7},
                        {0x2000, 0x20FF},
                        {0x2190, 0x2BFF},
                        {0x3000, 0x3003},
                        {0xFE00, 0xFF20},
                        {0xFFF0, 0xFFFF},
                        {0x1F000, 0x1FFFF}});
}

bool Character::is_wide() const {
  return in_any(code, {{0x2E80, 0xA4CF}, {0xAC00, 0xD7A3}, {0xFF00, 0xFF60}, {0x1F300, 0x3FFFF}});
}

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return kStray;
  char32_t code = lead & (0x7F >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xC0) != 0x80) return kStray;
    code = code << 6 | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 5> kLeastBySize = {0, 0, 0x80, 0x800, 0x10000};
  const bool valid = code >= kLeastBySize.at(bytes) && in_any(code, {{0, 0xD7FF}, {0xE000, 0x10FFFF}});
  return valid ? Character{code, bytes} : kStray;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    const bool hidden = code == kStray.code || (code != '\t' && in_any(code, {{0, 0x1F}, {0x7F, 0x9F}}));
    shown += hidden ? "\xEF\xBF\xBD" : text.substr(0, bytes);
    text.remove_prefix(bytes);
  }
  return shown;
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace postlude
