#include "support/system.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <system_error>

#include "support/fork_safety.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

constexpr std::string_view kTemporaryPrefix = ".postlude-temporary-";

thread_local std::string loader_error;

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

TargetError system_failure(std::string_view action, const std::filesystem::path& path) {
  const std::string reason = std::generic_category().message(errno);
  return TargetError{text_of("cannot ", action, " ", path, ": ", reason)};
}

OutOfMemory::OutOfMemory(std::int64_t bytes, std::string_view purpose)
    : message_(std::make_shared<const std::string>(
          text_of("there is not enough memory for ", bytes, " bytes of ", purpose))) {}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return text_of(file.rdbuf());
}

bool write_new_file(const std::filesystem::path& path, std::string_view bytes) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRWXU);
  if (file < 0) return false;
  const bool whole = write_all(file, bytes);
  return ::close(file) == 0 && whole;
}

TemporaryFolder::TemporaryFolder(const std::filesystem::path& parent) {
  std::string pattern = parent / text_of(kTemporaryPrefix, "XXXXXX");
  if (::mkdtemp(pattern.data()) == nullptr) throw system_failure("make a temporary folder in", parent);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

bool TemporaryFolder::is_abandoned(const std::filesystem::directory_entry& entry) {
  if (!entry.path().filename().string().starts_with(kTemporaryPrefix)) return false;
  std::error_code error;
  const std::filesystem::file_time_type changed = entry.last_write_time(error);
  return !error && changed < std::filesystem::file_time_type::clock::now() - std::chrono::days(1);
}

MemoryFile::MemoryFile(std::string_view bytes) : descriptor_(::memfd_create("postlude", MFD_CLOEXEC)) {
  if (descriptor_ >= 0 && write_all(descriptor_, bytes)) return;
  const std::string reason = std::generic_category().message(errno);
  if (descriptor_ >= 0) ::close(descriptor_);
  throw TargetError("cannot make a file in memory with memfd_create: " + reason);
}

MemoryFile::~MemoryFile() { ::close(descriptor_); }

std::filesystem::path MemoryFile::path() const { return text_of("/proc/self/fd/", descriptor_); }

std::optional<std::string> find_program(const std::string& name) {
  const auto runs = [](const std::string& path) { return ::access(path.c_str(), X_OK) == 0; };
  if (name.find('/') != std::string::npos) return runs(name) ? std::optional(name) : std::nullopt;
  const std::string folders = environment("PATH");
  for (const std::string_view folder : split_at(folders, ':')) {
    if (const std::string path = text_of(folder, "/", name); !folder.empty() && runs(path)) return path;
  }
  return std::nullopt;
}

bool run_program(const std::vector<std::string>& command, const std::filesystem::path& log,
                 std::optional<int> descriptor) {
  std::vector<std::string> words = command;
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (descriptor) {
    // Copying it away and back clears its close-on-exec flag. Copying it onto itself does so only from glibc 2.29 on.
    posix_spawn_file_actions_adddup2(&actions, *descriptor, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, *descriptor);
  }
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                   S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw TargetError(text_of("cannot run ", command[0], ": ", std::generic_category().message(error)));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status))
    throw TargetError(text_of(command[0], " was stopped by a signal: ", ::strsignal(WTERMSIG(status))));
  return WEXITSTATUS(status) == 0;
}

std::optional<Library> Library::open(const std::vector<std::string>& names) {
  // A child that was forked during dlopen would find the loader's tables half written.
  const std::lock_guard lock(setup_mutex());
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return Library(handle, name);
    loader_error = dlerror();
  }
  return std::nullopt;
}

std::optional<Library> Library::if_loaded(const std::string& name) {
  const std::lock_guard lock(setup_mutex());
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? std::optional(Library(handle, name)) : std::nullopt;
}

Library Library::global() { return {RTLD_DEFAULT, "the program"}; }

void Library::close() const {
  const std::lock_guard lock(setup_mutex());
  dlclose(handle_);
}

bool Library::has(const char* name) const { return dlsym(handle_, name) != nullptr; }

std::filesystem::path Library::file_of(const char* function) const {
  Dl_info place{};
  return dladdr(symbol(function), &place) != 0 ? place.dli_fname : name_;
}

std::string Library::last_error() { return loader_error; }

void* Library::symbol(const char* name) const {
  void* found = dlsym(handle_, name);
  if (found == nullptr) throw TargetError(text_of(name_, " has no function ", name, "; it may be too old"));
  return found;
}

}  // namespace postlude
