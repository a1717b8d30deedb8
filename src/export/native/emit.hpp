#pragma once

#include "export/native/interface.hpp"
#include "export/native/listing.hpp"

namespace postlude::exporting::native {

/// A listing, with numbers that may depend on `m` through the strides of the call's tensors.
struct Entry {
  int64_t rows;
  int64_t workspace_bytes;
  std::string pattern;
  std::vector<Linear> numbers;
};

/// From the listings of one plan at each of kSampleRows.
Entry entry_of(int64_t rows, const Listing& first, const Listing& second);

/// What kernel/chunks.hpp runs.
struct Program {
  Kernels kernels;
  Entry example{};
  std::vector<std::vector<Entry>> passes{};
  std::optional<Entry> finish{};
  int64_t totals_bytes = 0;
  std::map<ir::BufferId, std::vector<std::byte>> constants{};
};

std::string_view build_command(Machine machine);

std::string emit_source(const Interface& interface, const Program& program);

}  // namespace postlude::exporting::native
