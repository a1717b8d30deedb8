#include "compile/host_compiler.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <mutex>

#include "compile/disk_cache.hpp"
#include "postlude/error.hpp"
#include "support/fork_safety.hpp"
#include "support/printable.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace postlude::compile {
namespace {

// Never -ffast-math, which would lose NaNs and cancel the rounding constants of the math header.
constexpr std::array kFlags = {"-std=c++17",
                               "-O2",
                               "-ffp-contract=fast",
                               "-fno-math-errno",
                               "-fno-trapping-math",
                               "-fwrapv",
                               "-fno-exceptions",
                               "-fPIC",
                               "-shared",
                               "-nostdlib",
                               "-pipe",
                               "-w"};

#if defined(__aarch64__)
constexpr const char* kThisProcessor = "-mcpu=native";
#else
constexpr const char* kThisProcessor = "-march=native";
#endif

bool names_a_processor(const std::string& flag) { return flag.starts_with("-march=") || flag.starts_with("-mcpu="); }

std::vector<std::string> words_of(std::string_view command) {
  std::vector<std::string> words;
  for (const std::string_view word : split_at(command, ' ')) {
    if (!word.empty()) words.emplace_back(word);
  }
  return words;
}

// The processor's model and features. They decide what -march=native means, so they belong in the cache key.
const std::string& processor_features() {
  const std::lock_guard lock(setup_mutex());
  static const std::string features = [] {
    std::string found;
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line) && !line.empty();) {
      for (const char* field : {"model", "flags", "Features", "CPU part"}) {
        if (line.starts_with(field)) found += line + "\n";
      }
    }
    return found;
  }();
  return features;
}

// A private temporary folder for one compile or load.
class BuildFolder {
 public:
  const PrivateFolder& folder() const { return folder_; }

  std::filesystem::path write(std::string_view name, std::string_view bytes) const {
    if (!write_new_file(folder_ / name, bytes)) throw system_failure("write", temporary_ / name);
    return folder_ / name;
  }

  std::filesystem::path link(std::string_view name, const std::filesystem::path& target) const {
    if (::symlink(target.c_str(), (folder_ / name).c_str()) != 0)
      throw system_failure("make the link", temporary_ / name);
    return folder_ / name;
  }

 private:
  TemporaryFolder temporary_{DiskCache::of_user().working_folder()};
  PrivateFolder folder_{temporary_.path()};
};

// The loader maps an anonymous file in memory. A file on a network file system could be deleted by another machine,
// which would take the code away from under this process.
LoadedFunction load(const std::string& binary, const char* function) {
  const MemoryFile file(binary);
  // dlopen returns the library that it already has for a path, and /proc/self/fd/N repeats as descriptors are reused.
  // So it is given a link that is named after the contents.
  const BuildFolder build;
  const std::optional<Library> library = Library::open({build.link(digest(binary) + ".so", file.path())});
  if (!library) throw TargetError("cannot load a compiled kernel: " + Library::last_error());
  return {library->function<void>(function), [opened = *library] { opened.close(); }};
}

}  // namespace

std::optional<HostCompiler> HostCompiler::find() {
  const std::string chosen = environment("CXX");
  for (const std::string& candidate :
       chosen.empty() ? std::vector<std::string>{"c++", "g++", "clang++"} : std::vector{chosen}) {
    // CXX may be a path with spaces in it, or a command with arguments.
    std::vector<std::string> command = find_program(candidate) ? std::vector{candidate} : words_of(candidate);
    const std::optional<std::string> path = command.empty() ? std::nullopt : find_program(command[0]);
    struct stat status {};
    if (!path || ::stat(path->c_str(), &status) != 0) continue;
    command[0] = *path;
    if (std::ranges::none_of(command, names_a_processor)) command.emplace_back(kThisProcessor);
    command.insert(command.end(), kFlags.begin(), kFlags.end());
    std::string identity =
        text_of(join(command, " "), "\n", status.st_size, " ", status.st_mtime, "\n", processor_features());
    return HostCompiler(std::move(command), std::move(identity));
  }
  return std::nullopt;
}

bool HostCompiler::defines(std::string_view macro) const {
  std::unique_lock lock(setup_mutex());
  static std::map<std::string, std::string> known;
  if (!known.contains(identity_)) {
    lock.unlock();
    const DiskCache disk = DiskCache::of_user();
    const std::string key = identity_ + "macros";
    std::optional<std::string> text = disk.find(key);
    if (!text) disk.store(key, *(text = run("", {"-dM", "-E"})));
    lock.lock();
    known.emplace(identity_, *text);
  }
  return known.at(identity_).find(text_of("#define ", macro, " ")) != std::string::npos;
}

CompileJob HostCompiler::job(const std::string& source, const char* function) const {
  std::vector<std::string> flags = {"-lm", "-lc", "-lgcc"};
  // Otherwise clang splits each vector in two.
  if (defines("__AVX512F__")) flags.emplace_back("-mprefer-vector-width=512");
  return {identity_ + source, [*this, source, flags] { return run(source, flags); },
          [function](const std::string& binary) { return load(binary, function); }, -1};
}

std::string HostCompiler::run(const std::string& source, const std::vector<std::string>& flags) const {
  const BuildFolder build;
  const PrivateFolder& folder = build.folder();
  std::vector<std::string> command = command_;
  command.insert(command.end(), {build.write("kernel.cpp", source), "-o", folder / "kernel.so"});
  command.insert(command.end(), flags.begin(), flags.end());
  const std::optional<std::string> binary =
      run_program(command, folder / "log", folder.descriptor()) ? read_file(folder / "kernel.so") : std::nullopt;
  if (!binary) {
    constexpr std::size_t kShownBytes = 4000;
    const std::string log = read_file(folder / "log").value_or("");
    throw TargetError(text_of(command[0],
                              " failed to compile a kernel (g++ 12 or clang 14 is the least that will do):\n",
                              log.substr(0, character_boundary(log, kShownBytes))));
  }
  return *binary;
}

}  // namespace postlude::compile
