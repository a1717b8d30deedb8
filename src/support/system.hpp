#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "postlude/error.hpp"

namespace postlude {

/// "cannot <action> <path>", and the reason that errno gives.
TargetError system_failure(std::string_view action, const std::filesystem::path& path);

/// A std::bad_alloc, and so Python's MemoryError, that says what the memory was for.
class OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(std::int64_t bytes, std::string_view purpose);
  const char* what() const noexcept override { return message_->c_str(); }

 private:
  std::shared_ptr<const std::string> message_;  // so that a copy cannot throw
};

/// Empty if the variable is unset.
std::string environment(const char* name);

std::optional<std::string> read_file(const std::filesystem::path& path);

/// Creates a file that only its owner can use. Returns whether all of it was written.
bool write_new_file(const std::filesystem::path& path, std::string_view bytes);

/// A private folder, which the destructor removes.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::filesystem::path& parent);
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

  /// Whether an entry is one of these that a killed process left behind.
  static bool is_abandoned(const std::filesystem::directory_entry& entry);

 private:
  std::filesystem::path path_;
};

/// A file that is in no folder, and lasts until this is destroyed and nothing maps it.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes);
  ~MemoryFile();
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  /// A path that is valid in this process alone.
  std::filesystem::path path() const;

 private:
  int descriptor_;
};

/// The path of a program that is given by its path, or by its name on PATH.
std::optional<std::string> find_program(const std::string& name);

/// Runs a program, with no shell, and sends its output to `log`. It inherits `descriptor`, if there is one.
/// Returns whether it succeeded, and throws a TargetError if it could not start or a signal stopped it.
bool run_program(const std::vector<std::string>& command, const std::filesystem::path& log,
                 std::optional<int> descriptor = std::nullopt);

/// A shared library, which stays loaded for the life of the process unless it is closed.
class Library {
 public:
  /// The first of `names` that loads.
  static std::optional<Library> open(const std::vector<std::string>& names);
  /// The library of this name, only if the process has already loaded it.
  static std::optional<Library> if_loaded(const std::string& name);
  /// The program, with every library whose functions the loader offers to all others.
  static Library global();

  /// Unloads it, unless something else has it open too.
  void close() const;

  /// Looks in the libraries that it depends on as well.
  bool has(const char* name) const;

  /// Throws a TargetError if there is no such function.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

  /// The file that holds one of its functions.
  std::filesystem::path file_of(const char* function) const;

  /// Why the last `open` on this thread failed.
  static std::string last_error();

 private:
  Library(void* handle, std::string name) : handle_(handle), name_(std::move(name)) {}
  void* symbol(const char* name) const;

  void* handle_;
  std::string name_;
};

}  // namespace postlude
