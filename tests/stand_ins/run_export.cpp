// Calls an export whose parameters are all tensors, each of them a file: run_export M FILE...

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "exported.h"

namespace {

void* mapped(const char* path) {
  const int file = open(path, O_RDWR);
  return mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

template <std::size_t... I>
int run(int64_t m, char** paths, std::index_sequence<I...>) {
  const std::size_t bytes = exported_workspace_bytes(m);
  return exported_run(m, mapped(paths[I])..., std::aligned_alloc(256, bytes / 256 * 256 + 256), bytes, nullptr);
}

}  // namespace

int main(int, char** arguments) {
  return run(std::atoll(arguments[1]), arguments + 2, std::make_index_sequence<TENSORS>{});
}
