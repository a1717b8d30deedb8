#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// The matrices that lie side by side as a product's b, or else b alone. Padding is no panel.
std::vector<ir::NodeId> panels_of(const ir::Graph& graph, ir::NodeId b);

/// The value that `id` is a view of.
ir::NodeId behind_views(const ir::Graph& graph, ir::NodeId id);

}  // namespace postlude::transforms
