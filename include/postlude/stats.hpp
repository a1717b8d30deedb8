#pragma once

#include <cstdint>

namespace postlude {

struct Stats {
  std::int64_t compiles = 0;
  std::int64_t disk_hits = 0;
};

/// Counts for this process.
Stats stats();

}  // namespace postlude
