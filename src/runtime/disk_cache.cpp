#include "runtime/disk_cache.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "postlude/error.hpp"
#include "runtime/system.hpp"
#include "runtime/warnings.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".postlude";

bool is_private(const fs::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 && status.st_uid == ::geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// An entry is this, the bytes, and then their digest.
std::string header_of(const std::string& key) { return text_of(key.size(), "\n", key); }

}  // namespace

DiskCache::DiskCache(const fs::path& folder, std::uintmax_t capacity) : capacity_(capacity) {
  std::error_code ignored;
  const fs::path whole = fs::absolute(folder / "", ignored).parent_path();
  fs::create_directories(whole.parent_path(), ignored);
  ::mkdir(whole.c_str(), S_IRWXU);
  if (!fs::is_directory(whole, ignored)) {
    warn_once(text_of("kernels are not cached on disk: cannot make the folder ", folder));
  } else if (!is_private(whole)) {
    warn_once(text_of("kernels are not cached on disk: another user can write to ", folder));
  } else {
    folder_ = whole;
  }
}

DiskCache DiskCache::of_user() {
  if (const std::string chosen = environment("POSTLUDE_CACHE_DIR"); !chosen.empty()) return DiskCache(chosen);
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty())
    return DiskCache(fs::path(caches) / "postlude");
  return DiskCache(environment("HOME") + "/.cache/postlude");
}

fs::path DiskCache::path_of(const std::string& key) const { return folder_.value() / text_of(digest(key), kExtension); }

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (!folder_ || !is_private(path_of(key))) return std::nullopt;
  const std::string entry = read_file(path_of(key)).value_or("");
  const std::string header = header_of(key);
  const std::size_t frame = header.size() + digest("").size();
  if (entry.size() < frame || !entry.starts_with(header)) return std::nullopt;
  std::string bytes = entry.substr(header.size(), entry.size() - frame);
  if (!entry.ends_with(digest(bytes))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);  // eviction goes by last use
  return bytes;
}

void DiskCache::store(const std::string& key, const std::string& bytes) const {
  if (!folder_) return;
  try {
    const TemporaryFolder staging(*folder_);
    if (!write_new_file(staging / "entry", header_of(key) + bytes + digest(bytes)))
      throw TargetError("the entry was cut short");
    fs::rename(staging / "entry", path_of(key));
    evict();
  } catch (const std::runtime_error&) {
    warn_once(text_of("kernels are not cached on disk: cannot write to ", *folder_));
  }
}

fs::path DiskCache::working_folder() const {
  std::error_code ignored;
  constexpr std::uintmax_t kRoom = 16 << 20;
  if (folder_ && ::access(folder_->c_str(), W_OK) == 0 && fs::space(*folder_, ignored).available > kRoom)
    return *folder_;
  const std::string chosen = environment("TMPDIR");
  return chosen.empty() ? "/tmp" : chosen;
}

// Only our own entries are ever removed. Other processes may be removing them too, so errors mean nothing.
void DiskCache::evict() const {
  std::error_code error;
  std::multimap<fs::file_time_type, std::pair<fs::path, std::uintmax_t>> entries;
  std::uintmax_t total = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.value(), error)) {
    if (entry.path().extension() != kExtension) continue;
    const std::uintmax_t size = entry.file_size(error);
    if (error) continue;
    entries.insert({entry.last_write_time(error), {entry.path(), size}});
    total += size;
  }
  for (auto oldest = entries.begin(); total > capacity_; ++oldest) {
    fs::remove(oldest->second.first, error);
    total -= oldest->second.second;
  }
}

}  // namespace postlude::runtime
