#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// How a backward pass divides a product that it recomputes. Only tests change these.
struct ChunkSizes {
  int64_t fewest_chunks = 8;
  int64_t smallest = 1 << 21;   // elements in a chunk: enough to fill a device
  int64_t largest = 1 << 27;    // and then no more memory than this
  int64_t tile = 256;           // a width that every kernel's tiles divide
  int64_t deep = 2048;          // a K from which the product costs as much again as eager PyTorch's passes over it
  int64_t long_line = 1 << 14;  // elements that are too many to stay on the chip between two passes over them

  /// A chunk's share of one `extent` of a product that has `count` elements.
  Size width(const Size& count, const Size& extent) const;
};

/// The first columns of a product, if it is better to keep them than to recompute them. They are unrounded, since a
/// rounded logit would no longer cancel against its row's logsumexp.
std::optional<ir::NodeId> leading_columns(ir::Graph& graph, ir::NodeId product, const ChunkSizes& sizes);

/// Rewrites `targets` to compute `product` a chunk at a time, so that nothing of its size is ever stored. Chunks within
/// `leading` are read from there. The targets come back as they are if the product is small or is not needed, or if
/// no single pass along any of its dimensions gives them all.
std::vector<ir::NodeId> chunk(ir::Graph& graph, const std::vector<ir::NodeId>& targets, ir::NodeId product,
                              std::optional<ir::NodeId> leading, const ir::NodeSet& given, const ChunkSizes& sizes);

}  // namespace postlude::transforms
