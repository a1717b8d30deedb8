#pragma once

#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace postlude::transforms {

/// A value whose rows are copies of another's, or are constant. Rounding the source thus rounds the value.
struct GatheredRows {
  ir::NodeId source;
  std::vector<ir::NodeId> selectors;  // the indices and masks, with what the checks on them read
};

/// Matches `x[index]` behind any views and masks of whole rows.
std::optional<GatheredRows> as_gathered_rows(const ir::Graph& graph, ir::NodeId id);

}  // namespace postlude::transforms
