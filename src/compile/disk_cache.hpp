#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "compile/private_folder.hpp"

namespace postlude::compile {

/// Bytes by key, in a folder that only its owner can write to. An entry holds its whole key and a checksum, and
/// appears by an atomic rename, so a damaged, foreign or half-written one is simply not found.
class DiskCache {
 public:
  static constexpr std::uintmax_t kDefaultCapacity = std::uintmax_t{1} << 30;

  /// If the folder cannot be made or trusted, this warns, and holds nothing.
  explicit DiskCache(const std::filesystem::path& folder, std::uintmax_t capacity = kDefaultCapacity);

  /// In POSTLUDE_CACHE_DIR, or else in the XDG cache.
  static DiskCache of_user();

  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& bytes) const;

  /// Where to build kernels: the cache if it has room, and otherwise TMPDIR, which defaults to /tmp.
  std::filesystem::path working_folder() const;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  void make_room(std::uintmax_t added) const;
  void evict(std::uintmax_t most_bytes) const;

  std::filesystem::path location_;
  std::optional<PrivateFolder> folder_;
  std::uintmax_t capacity_;
};

}  // namespace postlude::compile
