#pragma once

#include "export/cutlass/nodes.hpp"

namespace postlude::exporting::cutlass {

/// Puts nodes together as the type `Root`, whose value is the last node's. A subgraph in which each node has one user
/// is a tree visitor; what is left, if anything, is a topological one. `arguments` ends by defining `root`.
void print_tree(Code& types, Code& arguments, const std::vector<Node>& nodes);

}  // namespace postlude::exporting::cutlass
