#include "support/text.hpp"

#include <array>
#include <charconv>
#include <cmath>

#include "support/numeric.hpp"

namespace postlude {

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size(); start += pieces.back().size() + 1)
    pieces.push_back(text.substr(start, text.find(separator, start) - start));
  return pieces;
}

std::string real_to_string(double value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  if (std::isfinite(value) && text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

// FNV-1a, at 128 bits.
std::string digest(std::string_view bytes) {
  constexpr UInt128 kPrime = (UInt128{1} << 88) + 0x13b;
  UInt128 state = UInt128{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const char byte : bytes) state = (state ^ static_cast<unsigned char>(byte)) * kPrime;
  std::string text(32, '0');
  for (char& digit : text) {
    digit = "0123456789abcdef"[static_cast<int>(state & 15)];
    state >>= 4;
  }
  return text;
}

}  // namespace postlude
