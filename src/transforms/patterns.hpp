#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

inline bool is_pointwise(const ir::Node& node, ir::Op op) {
  return node.kind == ir::NodeKind::Pointwise && node.op == op;
}

inline bool is_reduction(const ir::Node& node, ir::Reduction reduction) {
  return node.kind == ir::NodeKind::Reduce && node.reduction == reduction;
}

/// Looks through changes of label between floats, but not through a detach.
ir::NodeId behind_labels(const ir::Graph& graph, ir::NodeId id);

/// Looks through conversions between floats that round nothing.
ir::NodeId behind_widenings(const ir::Graph& graph, ir::NodeId id);

/// Floats, less a reduction of them that is broadcast back.
struct Centred {
  ir::NodeId terms;
  ir::NodeId centre;
};

/// Matches `x - reduction(x)`. The reduction may be of a detached `x`, and a maximum may be marked for gradients.
std::optional<Centred> match_centred(const ir::Graph& graph, ir::NodeId id, ir::Reduction reduction);

}  // namespace postlude::transforms
