#pragma once

#include "lowering/combiners.hpp"
#include "lowering/indexer.hpp"
#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Thrown when a concatenation changes piece at step `at` of `axis`, so that each side can be a program of its own.
struct Cut {
  ir::Axis axis;
  int64_t at;
};

/// Builds the instructions that give a node's value at a point.
class Scalariser {
 public:
  enum class Mode : std::uint8_t { Loop, Product, ProductWithCuts };

  Scalariser(Lowering& lowering, Mode mode, Shape extents = {});

  ir::Program& program() { return program_; }
  Indexer& indexer() { return indexer_; }

  /// A point that runs over all of `shape`.
  Point sweep(const Shape& shape);
  /// Says which points the program will store; call it before `value_at`.
  void set_domain(Point domain) { domain_ = std::move(domain); }

  ir::ValueId value_at(ir::NodeId node, const Point& point);
  /// One term of a reduction, at a point of its operand.
  Term term_at(const ir::Node& reduction, const Point& point);

  ir::Program finish() const;

 private:
  bool is_stored(ir::NodeId id) const;
  ir::ValueId elementwise(const ir::Node& node, const std::vector<ir::ValueId>& operands);
  ir::ValueId declared(ir::ValueId value, DType dtype);
  ir::ValueId moved(ir::NodeId id, Point point);
  ir::ValueId load(ir::BufferId id, const Point& point);
  ir::ValueId accumulator(const ir::Node& node, const Point& point);
  ir::ValueId concatenation(const ir::Node& node, Point point);
  void request_cut(const ir::Affine& index, int64_t boundary) const;
  ir::ValueId reduction(ir::NodeId id, Point point);
  ir::ValueId merged_partials(ir::NodeId id, const Point& point);
  Index reduction_index(const Shape& shape, int dim, const ir::Axes& in_use);
  void limit_recomputation(ir::NodeId id);

  Lowering& lowering_;
  const ir::Graph& graph_;
  Mode mode_;
  ir::Program program_;
  Indexer indexer_{program_};
  Point domain_;
  std::map<Point, std::map<ir::NodeId, ir::ValueId>> values_;
  std::map<ir::NodeId, int> visits_;
  std::map<std::pair<Shape, int>, Index> reduction_indices_;
  int open_reductions_ = 0;
};

}  // namespace postlude::lowering
