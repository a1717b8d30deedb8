#pragma once

#include <string>

#include "ir/graph.hpp"

// Different products that meet in an element can be the accumulators of one kernel, so that neither is stored. They
// then become a joint product: a `MatMul` with a pair of operands for each member, whose columns lie side by side.

namespace postlude::transforms {

/// The pairs of products whose elements some node combines one by one.
std::set<std::pair<ir::NodeId, ir::NodeId>> meeting_products(const ir::Graph& graph);

/// Makes a joint product of those that meet. For each that must stay apart, `obstacles` gets the reason.
ir::Graph join_products(const ir::Graph& graph, std::vector<std::string>& obstacles);

inline bool is_joint(const ir::Node& node) { return node.kind == ir::NodeKind::MatMul && node.operands.size() > 2; }

/// The deepest comes first. Any other product is its own only member.
std::vector<ir::Node> members_of(const ir::Graph& graph, const ir::Node& product);

/// Undoes the joins that made these.
ir::Graph separate_members(const ir::Graph& graph, const ir::NodeSet& products);

}  // namespace postlude::transforms
