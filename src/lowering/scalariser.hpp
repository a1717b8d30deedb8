#pragma once

#include "ir/reductions.hpp"
#include "lowering/indexer.hpp"
#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Thrown when a concatenation changes piece at step `at` of `axis`, so that each side can be a program of its own.
struct Cut {
  ir::Axis axis;
  Size at;
};

/// Builds the instructions that give a node's value at a point.
class Scalariser {
 public:
  enum class Mode : std::uint8_t {
    Loop,
    Product,
    ProductWithCuts,
    Copy,  // only to be shown to the copy pass: it adds no stage, and does not clamp the loads that it selects between
    Decode,  // only to be recognised as a decoding: it adds no stage
  };

  Scalariser(Lowering& lowering, Mode mode, Sizes extents = {});

  ir::Program& program() { return program_; }
  Indexer& indexer() { return indexer_; }

  /// A point that runs over all of `shape`.
  Point sweep(const Sizes& shape);
  /// Says which points the program will store; call it before `value_at`.
  void set_domain(Point domain) { domain_ = std::move(domain); }

  /// Reads `node`, or the value that it views or gathers from, where that is stored in its declared dtype, if it is.
  void read_rounded_source(ir::NodeId node);

  /// Has earlier stages store every reduction, so that the program has none.
  void store_reductions() { stores_reductions_ = true; }

  ir::ValueId value_at(ir::NodeId node, const Point& point);
  /// One term of a reduction, at a point of its operand.
  ir::Term term_at(const ir::Node& reduction, const Point& point);
  /// A top-k's list in a product stage, from a point that runs along its operand's line.
  ir::Instruction list_at(ir::NodeId top, const Point& point);

  ir::Program finish() const;

 private:
  std::optional<ir::BufferId> holder_of(ir::NodeId id) const;
  bool is_stored(ir::NodeId id) const { return holder_of(id).has_value(); }
  bool adds_stages() const { return mode_ != Mode::Copy && mode_ != Mode::Decode; }
  ir::ValueId elementwise(const ir::Node& node, const std::vector<ir::ValueId>& operands);
  ir::ValueId declared(ir::ValueId value, DType dtype);
  ir::ValueId moved(ir::NodeId id, Point point);
  ir::ValueId load(ir::BufferId id, const Point& point);
  ir::ValueId accumulator(const ir::Node& node, const Point& point);
  ir::BufferId row_groups(ir::NodeId id);
  ir::BufferId retyped(ir::NodeId id);
  ir::ValueId concatenation(const ir::Node& node, Point point);
  void request_cut(const ir::Affine& index, const Size& boundary) const;
  bool is_once_a_point(const Point& point) const;
  bool is_cheap_to_repeat(ir::NodeId reduction, const Point& point) const;
  ir::ValueId top_k(ir::NodeId id, Point point);
  ir::ValueId gather_at_top_k(const ir::Node& gather, Point point);
  ir::ValueId scatter(ir::NodeId id, Point point);
  ir::ValueId last_writer(ir::NodeId id, const Point& point);
  Index position_along(int dim, const Sizes& shape, ir::ValueId number);
  ir::ValueId reduction(ir::NodeId id, Point point);
  ir::ValueId merged_partials(ir::NodeId id, const std::vector<ir::BufferId>& buffers, const Point& point);
  Index reduction_index(const Sizes& shape, int dim, const ir::Axes& in_use);
  void limit_recomputation(ir::NodeId id);

  Lowering& lowering_;
  const ir::Graph& graph_;
  Mode mode_;
  ir::Program program_;
  Indexer indexer_{program_, mode_ == Mode::Decode ? Indexer::Splits::Ragged : Indexer::Splits::Even,
                   mode_ == Mode::Loop};
  Point domain_;
  std::optional<ir::NodeId> rounded_source_;
  std::map<Point, std::map<ir::NodeId, ir::ValueId>> values_;
  std::map<ir::NodeId, int> visits_;
  std::map<std::pair<Sizes, int>, Index> reduction_indices_;
  int open_reductions_ = 0;
  bool stores_reductions_ = false;
};

}  // namespace postlude::lowering
