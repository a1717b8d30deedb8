#include "compile/disk_cache.hpp"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <map>

#include "postlude/error.hpp"
#include "support/fork_safety.hpp"
#include "support/system.hpp"
#include "support/text.hpp"
#include "support/warnings.hpp"

namespace postlude::compile {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".postlude";

bool can_build_in(const fs::path& folder) {
  constexpr std::uintmax_t kRoom = 16 << 20;
  struct statvfs volume {};
  return ::access(folder.c_str(), W_OK) == 0 && ::statvfs(folder.c_str(), &volume) == 0 &&
         volume.f_bavail * volume.f_frsize > kRoom;
}

// An entry's file holds this header, the cached bytes, and then their digest.
std::string header_of(const std::string& key) { return text_of(key.size(), "\n", key); }

}  // namespace

DiskCache::DiskCache(const fs::path& folder, std::uintmax_t capacity) : capacity_(capacity) {
  std::error_code ignored;
  location_ = fs::absolute(folder / "", ignored).parent_path();
  fs::create_directories(location_.parent_path(), ignored);
  try {
    if (::mkdir(location_.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw system_failure("make the folder", location_);
    folder_.emplace(location_);
  } catch (const TargetError& error) {
    warn_once(text_of("kernels are not cached on disk: ", error.what()));
  }
}

DiskCache DiskCache::of_user() {
  if (const std::string chosen = environment("POSTLUDE_CACHE_DIR"); !chosen.empty()) return DiskCache(chosen);
  if (const fs::path caches = environment("XDG_CACHE_HOME"); !caches.empty()) return DiskCache(caches / "postlude");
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
    const TemporaryFolder staging(folder_->path());
    const std::string entry = header_of(key) + bytes + digest(bytes);
    if (!write_new_file(staging / "entry", entry)) throw TargetError("the entry was cut short");
    fs::rename(staging / "entry", path_of(key));
    make_room(entry.size());
  } catch (const std::runtime_error&) {
    warn_once(text_of("kernels are not cached on disk: cannot write to ", location_));
  }
}

fs::path DiskCache::working_folder() const {
  if (folder_ && can_build_in(location_)) return location_;
  const fs::path chosen = environment("TMPDIR");
  return chosen.empty() ? "/tmp" : chosen;
}

// Listing a full cache takes as long as compiling a small kernel. So eviction leaves some room, and this process lists
// the cache again only once it has filled that.
void DiskCache::make_room(std::uintmax_t added) const {
  const std::uintmax_t room = capacity_ / 64;
  {
    const std::lock_guard lock(setup_mutex());
    static std::map<fs::path, std::uintmax_t> added_since_listing;
    std::uintmax_t& total = added_since_listing.try_emplace(location_, room).first->second;
    total += added;
    if (total <= room) return;
    total = 0;
  }
  evict(capacity_ - room);
}

// Only our own entries are ever removed. Other processes may be removing them too, so errors are ignored.
void DiskCache::evict(std::uintmax_t most_bytes) const {
  std::error_code error;
  std::multimap<fs::file_time_type, std::pair<fs::path, std::uintmax_t>> entries;
  std::uintmax_t total = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.value().path(), error)) {
    if (TemporaryFolder::is_abandoned(entry)) fs::remove_all(entry.path(), error);
    if (entry.path().extension() != kExtension) continue;
    const std::uintmax_t size = entry.file_size(error);
    if (error) continue;
    entries.insert({entry.last_write_time(error), {entry.path(), size}});
    total += size;
  }
  for (auto oldest = entries.begin(); total > most_bytes; ++oldest) {
    fs::remove(oldest->second.first, error);
    total -= oldest->second.second;
  }
}

}  // namespace postlude::compile
