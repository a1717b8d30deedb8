#include "compile/private_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "postlude/error.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace postlude::compile {
namespace {

// Opens the folder with a descriptor above 2. In a process that has closed its standard streams, a plain open could
// return 1 or 2, which the compiler's process replaces with its log.
int open_past_standard_streams(const std::filesystem::path& folder) {
  const int first = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (first < 0 || first > STDERR_FILENO) return first;
  const int moved = ::fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  ::close(first);
  return moved;
}

}  // namespace

bool is_private(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 && status.st_uid == ::geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

PrivateFolder::PrivateFolder(const std::filesystem::path& folder) : descriptor_(open_past_standard_streams(folder)) {
  if (descriptor_ < 0) throw system_failure("open the folder", folder);
  if (is_private(path())) return;
  const bool reachable = ::access(path().c_str(), F_OK) == 0;
  ::close(descriptor_);
  throw TargetError(reachable ? text_of("another user can write to ", folder) : "Postlude needs /proc to be mounted");
}

PrivateFolder::~PrivateFolder() { ::close(descriptor_); }

std::filesystem::path PrivateFolder::path() const { return text_of("/proc/self/fd/", descriptor_); }

}  // namespace postlude::compile
