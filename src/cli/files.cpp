#include "cli/files.hpp"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>

#include "postlude/error.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace postlude::cli {
namespace {

namespace fs = std::filesystem;

ArgumentError failure(std::string_view verb, const fs::path& path, int code) {
  return ArgumentError(text_of("cannot ", verb, " ", path.string(), ": ", std::generic_category().message(code)));
}

}  // namespace

bool has_suffix(std::string_view path, std::string_view suffix) {
  return path.size() >= suffix.size() &&
         ::strncasecmp(path.substr(path.size() - suffix.size()).data(), suffix.data(), suffix.size()) == 0;
}

std::string read_input(const fs::path& path, std::size_t limit) {
  const auto close = [](std::FILE* file) { return file == stdin ? 0 : std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(path == "-" ? stdin : std::fopen(path.c_str(), "rb"), close);
  if (!file) throw failure("read", path, errno);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (const std::size_t size = std::fread(block.data(), 1, std::min(block.size(), limit - bytes.size()), file.get()))
    bytes.append(block.data(), size);
  if (std::ferror(file.get()) != 0) throw failure("read", path, errno);
  return bytes;
}

void require_vacant(const fs::path& path, bool may_replace) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (error && error != std::errc::no_such_file_or_directory) throw failure("write", path, error.value());
  if (!fs::exists(status)) return;
  if (!fs::is_regular_file(status)) throw ArgumentError(text_of(path.string(), " exists, and is not a plain file"));
  if (!may_replace) throw ArgumentError(text_of(path.string(), " exists; --force replaces it"));
}

void write_output(const fs::path& path, std::string_view bytes, bool may_replace) try {
  const fs::path folder = fs::absolute(path).parent_path();
  fs::create_directories(folder);
  const TemporaryFolder staging(folder);
  std::ofstream file(staging / "output", std::ios::binary);
  if (!(file << bytes << std::flush)) throw failure("write", path, errno);
  require_vacant(path, may_replace);
  fs::rename(staging / "output", path);
} catch (const fs::filesystem_error& error) {
  throw failure("write", path, error.code().value());
} catch (const TargetError& error) {
  throw ArgumentError(error.what());
}

}  // namespace postlude::cli
