#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// For each node, whether it is computed from `value` with no product between.
std::vector<bool> epilogue_of(const ir::Graph& graph, ir::NodeId value);

/// Whether `source`, which `operand` is a view of or gathers from, is still to be computed. It is not if it is given,
/// or if a given node lies between them.
bool lacks_source(const ir::Graph& graph, ir::NodeId operand, ir::NodeId source, const ir::NodeSet& given);

/// What must be in memory for the products that `roots` need to read their operands, where it is in `value`'s epilogue.
std::vector<ir::NodeId> operands_from(const ir::Graph& graph, ir::NodeId value, const std::vector<ir::NodeId>& roots,
                                      const ir::NodeSet& given);

/// Adds copies of `roots` that see each of `values` rounded to its dtype, as it will be read from memory.
std::vector<ir::NodeId> with_rounded(ir::Graph& graph, const std::vector<ir::NodeId>& roots, const ir::NodeSet& values);

}  // namespace postlude::transforms
