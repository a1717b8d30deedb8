#pragma once

#include "ir/product.hpp"
#include "lowering/stage.hpp"

namespace postlude::lowering {

/// A graph on its way to becoming kernels, which run in the order `before`, `products`, `after`.
struct Lowering {
  Lowering(const ir::Graph& graph, const ir::Signature& signature);

  ir::BufferId add_workspace(std::string name, DType dtype, const Shape& shape);

  int64_t column_count() const { return panels.back().end_column; }

  const ir::Graph& graph;
  const ir::Signature& signature;
  ir::Product product;
  std::vector<ir::Panel> panels;
  std::vector<bool> from_accumulator;
  bool subtracts_peak;  // see peaks.hpp

  std::vector<ir::Buffer> buffers;                           // the signature's, then workspace
  std::vector<ir::BufferId> arguments;                       // where each argument is read from
  std::map<ir::NodeId, ir::BufferId> stored;                 // nodes that some stage writes out whole
  std::map<ir::NodeId, std::vector<ir::BufferId>> partials;  // reductions that tiles summarise, as [slot][element]
  std::optional<ir::BufferId> row_groups;  // of a grouped product; written only if some stage reads it
  std::vector<int> pending_results;        // those that no product stage writes

  std::map<ir::NodeId, int> loop_visits;  // how many loop stages have lately worked each node out

  std::vector<LoopStage> before;
  std::vector<ProductStage> products;
  std::vector<LoopStage> after;
  std::vector<std::string> splits;  // each reason why an accumulator-sized intermediate is stored
};

/// Step one. Puts all that it can into product stages, and has them store what the rest will need. With `general`, it
/// fuses nothing: this is the path that every graph can take, and all fusion is an optimisation over it.
void fuse_into_products(Lowering& lowering, const TileLimits& limits, bool general);

/// How many partial results tiles leave along each axis, if a reduction runs along it.
struct SlotCounts {
  int64_t rows;
  int64_t groups;
  int64_t columns;

  int64_t total() const { return rows * groups * columns; }
};

inline SlotCounts count_tiles(const ProductStage& stage, int64_t rows, int64_t groups, int64_t width) {
  return {stage.row_tiles(rows), ceil_div(stage.extent(kGroup), groups), ceil_div(stage.extent(kColumn), width)};
}

/// Step two, once a product stage's tile is chosen. Gives each tile's partial results a place.
void assign_slots(Lowering& lowering, ProductStage& stage, const SlotCounts& counts);

/// Step three. Adds the stages that compute the pending results, and the rows' groups if they are needed.
void add_remaining_stages(Lowering& lowering);

/// Adds a loop stage that writes `node` to workspace, unless one has.
void materialise(Lowering& lowering, ir::NodeId node);

/// Has stages read a copy of an argument, which is made before any of them runs.
void read_from_copy(Lowering& lowering, ir::BufferId argument);

/// Whether each read of `argument` is at the element of `result` that is being written.
bool can_share_memory(const Lowering& lowering, ir::BufferId argument, ir::BufferId result);

}  // namespace postlude::lowering
