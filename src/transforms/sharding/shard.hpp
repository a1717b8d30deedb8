#pragma once

#include "ir/expr.hpp"
#include "transforms/sharding/cuts.hpp"

namespace postlude::transforms {

/// Every shard along `axes` contributes its `partial`, and then knows the placeholder `result`.
struct Exchange {
  ir::NodeId result;
  ir::NodeId partial;
  std::vector<int> axes;
  bool is_sum;  // if not, each partial is a row, and the result has all of the rows in order
};

/// What a graph computes on one part of its shared node: a rank's shard, or a chunk of a backward pass.
struct Shard {
  struct Place {
    std::vector<int> coordinates;  // along each axis
    /// Gives the shard's part of an input.
    std::function<ir::NodeId(ir::NodeId input, const Cuts& cuts)> piece_of;
    int phase = 0;                            // for the products that are cut
    ir::NodeSet differentiated{};             // the nodes that a gradient will pass through
    std::optional<ir::NodeId> shared_node{};  // the shard's part of that node, if it is known without computing
  };

  std::vector<ir::NodeId> results;
  std::vector<Exchange> exchanges;  // in the same order for every shard
};

/// Adds the shard's nodes to `graph`. Throws NotLocal.
Shard make_shard(ir::Graph& graph, const Cutting& cutting, const Shard::Place& place);

}  // namespace postlude::transforms
