#pragma once

#include <filesystem>

namespace postlude::compile {

/// Whether this user owns a file or folder, and no other can write to it.
bool is_private(const std::filesystem::path& path);

/// A folder that is held open. Whoever can write to one of its ancestors could put another folder in its place after
/// it has been checked, so its files are named through the descriptor, which stays with this one.
class PrivateFolder {
 public:
  /// Throws a TargetError if it cannot be opened, or is not private.
  explicit PrivateFolder(const std::filesystem::path& folder);
  ~PrivateFolder();
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;

  /// A path that is valid in this process, and in a child that is given `descriptor()`.
  std::filesystem::path path() const;
  std::filesystem::path operator/(std::string_view name) const { return path() / name; }
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace postlude::compile
