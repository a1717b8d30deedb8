#pragma once

#include "transforms/sharding/shard.hpp"

namespace postlude::transforms {

/// Bounds that are `width` apart. The first `kept` positions end on one.
Sizes chunk_bounds(const Size& extent, int64_t width, const Size& kept = 0);

/// Some targets, written out once for each chunk of a product. Throws NotLocal if one pass over the chunks is not
/// enough.
class Chunks {
 public:
  /// Chunks within the `leading` columns are read from there.
  Chunks(ir::Graph& graph, const std::vector<ir::NodeId>& targets, ir::NodeSet given, const Sharing& sharing,
         std::optional<ir::NodeId> leading = std::nullopt);

  int count() const { return length(chunks_); }
  /// Whether each chunk has a piece of a target. The others come from the exchanges.
  bool is_cut(int target) const { return cutting_.of_results()[target][0].has_value(); }
  ir::NodeId piece(int chunk, int target) const;
  const std::vector<Exchange>& exchanges() const { return chunks_[0].exchanges; }
  ir::NodeId partial(int chunk, int exchange) const;

  /// The first `target_count` targets, whole. `sums` has the totals of any exchanges that the caller has added up
  /// itself.
  std::vector<ir::NodeId> join(int target_count, const std::map<int, ir::NodeId>& sums = {});

 private:
  ir::NodeId within_one_pass(const Shard& chunk, ir::NodeId id) const;
  ir::NodeId combine(int exchange);

  ir::Graph& graph_;
  ir::NodeSet given_;
  Cutting cutting_;
  std::vector<Shard> chunks_;
};

}  // namespace postlude::transforms
