#pragma once

#include <string>
#include <string_view>

/// Text is UTF-8, and is handled as bytes: nothing here decodes or validates it.
namespace postlude {

/// Whether a byte continues a character, rather than starting one.
constexpr bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// The last position up to `at` where `text` can be cut without splitting a character.
std::size_t character_boundary(std::string_view text, std::size_t at);

/// `text` with each control character but a tab written as an escape such as `\x1b`, so that it is one line and safe
/// to send to a terminal. It stops at the last whole character within the first `most_bytes`.
std::string printable(std::string_view text, std::size_t most_bytes = std::string_view::npos);

}  // namespace postlude
