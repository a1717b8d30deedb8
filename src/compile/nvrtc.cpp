#include "compile/nvrtc.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "postlude/error.hpp"
#include "support/fork_safety.hpp"
#include "support/numeric.hpp"
#include "support/printable.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace postlude::compile {
namespace {

namespace fs = std::filesystem;

// Versions are numbered as the driver numbers them: 12050 is 12.5. Older ones reject some of our kernels, or
// serialise their wgmma instructions.
constexpr int kOldestVersion = 12050;
constexpr int kNewestKnownMajor = 13;

std::vector<std::string> pip_folders;

std::string version_to_string(int version) { return text_of(version / 1000, ".", version % 1000 / 10); }

struct Nvrtc {
  explicit Nvrtc(Library opened) : library(std::move(opened)), file(library.file_of("nvrtcVersion")) {
    int major = 0;
    int minor = 0;
    library.function<int(int*, int*)>("nvrtcVersion")(&major, &minor);
    version = 1000 * major + 10 * minor;
  }

  bool compiles_for(int architecture) const {
    int count = 0;
    library.function<int(int*)>("nvrtcGetNumSupportedArchs")(&count);
    std::vector<int> architectures(count);
    library.function<int(int*)>("nvrtcGetSupportedArchs")(architectures.data());
    return contains(architectures, architecture);
  }

  // Why this NVRTC cannot be used, or empty if it can.
  std::string objection(int architecture, std::optional<int> driver) const {
    if (version < kOldestVersion) return "is too old";
    // A driver loads what any NVRTC of its own major version has compiled, but nothing from a later one.
    if (driver && version / 1000 > *driver / 1000)
      return text_of("is too new for the driver, which supports CUDA ", version_to_string(*driver));
    return compiles_for(architecture) ? "" : text_of("cannot compile for sm_", architecture);
  }

  Library library;
  fs::path file;
  int version = 0;
};

// Tries each NVRTC in some folders. It keeps the newest usable one loaded, and the reasons against the others.
class Search {
 public:
  explicit Search(const CudaPlatform& platform)
      : architecture_(platform.architecture), driver_(platform.driver_version) {}

  // An empty folder stands for wherever the loader looks.
  void look_in(const fs::path& folder) {
    for (int major = std::max(kNewestKnownMajor, driver_.value_or(0) / 1000); major >= 12; --major) {
      if (best_ && best_->version / 1000 > major) return;
      if (const std::optional<Library> library = Library::open({folder / text_of("libnvrtc.so.", major)}))
        consider(Nvrtc(*library));
    }
  }

  const std::optional<Nvrtc>& best() const { return best_; }

  TargetError failure() const {
    const bool needs_12 = driver_ && *driver_ < 13000;
    return TargetError(text_of("GPU kernels need NVRTC ", version_to_string(kOldestVersion), " or later, and ",
                               objections_.empty() ? "there is none" : join(objections_, ", and "), ": pip install ",
                               needs_12 ? "--upgrade nvidia-cuda-nvrtc-cu12" : "'postlude[cuda]'",
                               ", or set CUDA_HOME to a toolkit that has one"));
  }

 private:
  void consider(Nvrtc found) {
    if (const std::string objection = found.objection(architecture_, driver_); !objection.empty()) {
      const std::string sentence =
          text_of(version_to_string(found.version), " in ", found.file.string(), " ", objection);
      if (!contains(objections_, sentence)) objections_.push_back(sentence);
    } else if (!best_) {
      best_ = found;
      return;
    } else if (found.version > best_->version) {
      std::swap(found, *best_);
    }
    // Unload the rejected library, or the loader would give it to anyone else who asks for NVRTC by its bare name.
    found.library.close();
  }

  int architecture_;
  std::optional<int> driver_;
  std::optional<Nvrtc> best_;
  std::vector<std::string> objections_;
};

// The one in CUDA_HOME if it is usable, since that is how a user chooses, and otherwise the newest.
Nvrtc choose_nvrtc(const CudaPlatform& platform) {
  Search search(platform);
  if (const fs::path home = environment("CUDA_HOME"); !home.empty()) {
    search.look_in(home / "lib64");
    search.look_in(home / "lib");  // as conda lays it out
  }
  if (!search.best()) {
    // The loader comes first, because it answers a bare name with whichever library of that name is already loaded.
    // For the same reason LD_LIBRARY_PATH is also searched by hand: PyTorch may have loaded an older one.
    search.look_in("");
    for (const std::string& folder : pip_folders) search.look_in(folder);
    const std::string loader_path = environment("LD_LIBRARY_PATH");
    for (const std::string_view folder : split_at(loader_path, ':')) search.look_in(folder);
    search.look_in("/usr/local/cuda/lib64");
  }
  if (!search.best()) throw search.failure();
  const Nvrtc& chosen = *search.best();
  // NVRTC asks for this by bare name, which finds it in a folder of pip's only if it is already loaded.
  Library::open({chosen.file.parent_path() / ("libnvrtc-builtins.so." + version_to_string(chosen.version))});
  return chosen;
}

const Nvrtc& nvrtc_for(const CudaPlatform& platform) {
  const int architecture = platform.architecture;
  const std::lock_guard lock(setup_mutex());
  static std::map<int, Nvrtc> chosen;
  if (!chosen.contains(architecture)) chosen.emplace(architecture, choose_nvrtc(platform));
  return chosen.at(architecture);
}

std::vector<std::string> options_for(const CudaPlatform& platform) {
  const int architecture = platform.architecture;
  // Without -default-device, NVRTC takes a generic lambda for a host function.
  std::vector<std::string> options = {text_of("-arch=sm_", architecture, architecture == 90 ? "a" : ""), "-std=c++17",
                                      "-default-device", "-w", "--ptxas-options=-v"};
  // By default NVRTC raises the process's stack limit and then restores it, which is a race between two compiles.
  options.emplace_back("--modify-stack-limit=false");
  if (nvrtc_for(platform).version >= 12090) options.emplace_back("--no-cache");  // NVRTC's cache would duplicate ours
  return options;
}

}  // namespace

void set_nvrtc_folders(std::vector<std::string> folders) {
  const std::lock_guard lock(setup_mutex());
  pip_folders = std::move(folders);
}

std::string nvrtc_identity(const CudaPlatform& platform) {
  return text_of("nvrtc ", version_to_string(nvrtc_for(platform).version), " ", join(options_for(platform), " "), "\n");
}

Cubin compile_cuda(const std::string& source, const CudaPlatform& platform) {
  const Nvrtc& nvrtc = nvrtc_for(platform);
  const Library& library = nvrtc.library;
  const auto check = [&](int status, std::string_view log = "") {
    if (status == 0) return;
    constexpr std::size_t kShownBytes = 4000;
    throw TargetError(text_of("NVRTC ", version_to_string(nvrtc.version), " failed to compile a kernel for sm_",
                              platform.architecture, ": ",
                              library.function<const char*(int)>("nvrtcGetErrorString")(status), "\n",
                              log.substr(0, character_boundary(log, kShownBytes))));
  };
  void* program = nullptr;
  check(library.function<int(void**, const char*, const char*, int, const char**, const char**)>("nvrtcCreateProgram")(
      &program, source.c_str(), "postlude.cu", 0, nullptr, nullptr));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, library.function<int(void**)>("nvrtcDestroyProgram"));

  const std::vector<std::string> options = options_for(platform);
  std::vector<const char*> words;
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());
  const int status =
      library.function<int(void*, int, const char**)>("nvrtcCompileProgram")(program, length(words), words.data());
  const auto read = [&](const char* sizer, const char* getter) {
    std::size_t size = 0;
    check(library.function<int(void*, std::size_t*)>(sizer)(program, &size));
    std::string bytes(size, '\0');
    check(library.function<int(void*, char*)>(getter)(program, bytes.data()));
    return bytes;
  };
  std::string log = read("nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  std::erase(log, '\0');
  check(status, log);
  return {read("nvrtcGetCUBINSize", "nvrtcGetCUBIN"), log};
}

}  // namespace postlude::compile
