#pragma once

#include "export/native/interface.hpp"
#include "export/native/listing.hpp"

namespace postlude::exporting::native {

/// One plan, as kernel/plans.hpp has it.
struct Entry {
  RowRange range;
  Size workspace_bytes;
  std::string launches;
};

struct Program {
  Kernels kernels;
  std::vector<Entry> entries{};  // a call takes the first that holds
  std::map<ir::BufferId, std::vector<std::byte>> constants{};
};

std::string_view build_command(Machine machine);

std::string emit_source(const Interface& interface, const Program& program);

}  // namespace postlude::exporting::native
