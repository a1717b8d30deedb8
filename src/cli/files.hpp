#pragma once

#include <filesystem>
#include <string>
#include <string_view>

/// The files that a user names. Each function throws an ArgumentError with the path and the system's reason.
namespace postlude::cli {

/// In upper or lower case. `suffix` is given in lower case.
bool has_suffix(std::string_view path, std::string_view suffix);

/// Reads at most `limit` bytes. "-" is standard input.
std::string read_input(const std::filesystem::path& path, std::size_t limit = std::string::npos);

void require_vacant(const std::filesystem::path& path, bool may_replace);

/// Makes any missing folders. The file appears whole or not at all.
void write_output(const std::filesystem::path& path, std::string_view bytes, bool may_replace);

}  // namespace postlude::cli
