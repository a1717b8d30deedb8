#pragma once

#include "codegen/load_kinds.hpp"
#include "codegen/target.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::codegen {

/// Everything that a call does, for one signature.
struct Plan {
  std::vector<ir::Buffer> buffers;            // the signature's, then workspace
  std::map<ir::BufferId, Size> workspace_at;  // the byte offset of each buffer that is workspace
  Size workspace_bytes = 0;
  std::vector<Launch> launches;
  std::vector<std::string> splits;         // why an accumulator-sized intermediate is stored
  std::vector<std::string> intermediates;  // what is stored for a later kernel, and why
  /// Results of which only indexed places are stored, so that each must be the argument that it is an alias of.
  std::set<ir::BufferId> partly_written;
  LoadKinds loads;
  Size product_elements = 0;  // that the launches compute between them, which may be some more than once
};

/// Lowers an optimised graph, and has the target plan each stage.
Plan make_plan(const ir::Graph& graph, const ir::Signature& signature, const Target& target, bool general,
               const transforms::Dump& dump);

}  // namespace postlude::codegen
