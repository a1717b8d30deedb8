#pragma once

#include "ir/graph.hpp"

namespace postlude::cli {

/// The bytes that are read and written, without an epilogue's a and b.
struct Traffic {
  double unfused;  // with a kernel for each operation, and views for free
  double fused;    // with each argument read once, each result written once, and the workspace written and read
};

Traffic traffic_of(const ir::Graph& graph, int operand_count, int64_t workspace_bytes);

}  // namespace postlude::cli
