#pragma once

#include <string>

#include "ir/graph.hpp"

namespace postlude::transforms {

/// Thrown if an element needs values from several shards along an axis, other than through a sum or a reduction.
struct NotLocal {
  int axis;
  std::string reason;
};

/// A dimension is a series of runs, and a shard has the same fraction of each. Most often there is one run.
struct Cut {
  static constexpr int kAlongK = -1;  // in the place of a dimension: a product's K is cut, and its result is not

  int dim;
  Sizes runs;

  auto operator<=>(const Cut&) const = default;
};

using Cuts = std::vector<std::optional<Cut>>;  // one for each axis

struct Window {
  Size start;
  Size count;
};

/// A way in which a node is shared out: shard i has the part from `bounds[i]` to `bounds[i + 1]` of `bounds.back()`.
struct Axis {
  Cut cut;
  Sizes bounds;

  int shard_count() const { return length(bounds) - 1; }
  /// A shard's part of a run.
  Window window(int shard, const Size& extent) const;
  /// Whether every shard's part of such a run is whole.
  bool divides(const Size& extent) const;
};

/// One node, and how it is shared out. What is computed from it follows, and everything else is cut as it is needed.
struct Sharing {
  ir::NodeId node;
  std::vector<Axis> axes;
};

/// How each value of a graph is shared out. It is the same for every shard. Throws NotLocal.
class Cutting {
 public:
  /// One way in which a node is needed, and how its operands are then cut.
  struct Demand {
    ir::NodeId node;
    Cuts cuts;
    std::vector<Cuts> of_operands;
  };

  Cutting(const ir::Graph& graph, const std::vector<ir::NodeId>& results, Sharing sharing, ir::NodeSet given = {});

  const Axis& axis(int index) const { return sharing_.axes[index]; }
  ir::NodeId shared_node() const { return sharing_.node; }
  bool is_input(ir::NodeId id) const { return given_.contains(id) || graph_[id].kind == ir::NodeKind::Argument; }
  const std::vector<ir::NodeId>& results() const { return results_; }
  const std::vector<Cuts>& of_results() const { return of_results_; }
  /// Operands first.
  const std::vector<Demand>& demands() const { return demands_; }

 private:
  std::optional<Cut> own_cut(ir::NodeId id, int axis) const;
  std::optional<Sizes> k_runs(ir::NodeId product, int axis) const;
  std::optional<Cut> inherited(ir::NodeId id, int axis) const;
  Cuts demand(ir::NodeId id, const Cuts& cuts, int position) const;
  std::optional<Cut> consumed(ir::NodeId id, int position, int axis) const;
  std::optional<Cut> behind(const ir::Node& node, int position, const Cut& cut, int axis) const;
  Cut reshaped(const Cut& cut, int axis, const Sizes& from, const Sizes& to) const;
  Cut sliced(const Cut& cut, int axis, const Size& start, const Size& count, int64_t step) const;
  bool divides(int axis, const Sizes& runs) const;

  const ir::Graph& graph_;
  std::vector<ir::NodeId> results_;
  Sharing sharing_;
  ir::NodeSet given_;
  std::map<ir::NodeId, Cuts> own_cuts_;  // of the nodes that depend on the shared one
  std::vector<Cuts> of_results_;
  std::vector<Demand> demands_;
};

}  // namespace postlude::transforms
