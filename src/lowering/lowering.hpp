#pragma once

#include "lowering/candidates.hpp"
#include "lowering/product.hpp"
#include "lowering/stage.hpp"
#include "transforms/indexed_writes.hpp"
#include "transforms/partition.hpp"

namespace postlude::lowering {

/// A value that the current segment must leave in memory, `offset` elements into a buffer whose strides it follows.
struct Output {
  ir::NodeId node;
  ir::BufferId buffer;
  Size offset = 0;
  bool is_beside = false;  // see `ResultPiece`
};

/// The part of a lowering that each segment has to itself. Its stages run in the order `before`, `products`, `after`.
struct SegmentLowering {
  std::optional<ir::NodeId> accumulator;  // the segment's product, if it has one
  Product product;
  std::vector<bool> from_accumulator;
  bool subtracts_peak = false;  // see peaks.hpp

  std::vector<Output> outputs;
  std::vector<Output> pending;                               // those that no product stage writes
  std::map<ir::NodeId, std::vector<ir::BufferId>> partials;  // reductions that tiles summarise, as [slot][element]
  std::map<ir::NodeId, ir::BufferId> row_groups;             // each is written only if some stage reads it
  std::map<ir::NodeId, Candidates> candidates;               // top-ks that tiles narrow down
  std::map<ir::NodeId, int> loop_visits;                     // how many loop stages have lately worked each node out

  /// Whether a product's kernel leaves something that does not depend on the product. Stages that are added from then
  /// on may read that, so they all run after it.
  bool defers_stages = false;
  bool may_have_prologue = false;

  std::vector<LoopStage> before;
  std::vector<LoopStage> prologue;  // the last of `before`, if the product's own kernel runs them first
  std::vector<ProductStage> products;
  std::vector<LoopStage> after;
};

/// A graph on its way to becoming kernels, one segment at a time. `Checkpoint` must cover each member that changes.
struct Lowering : SegmentLowering {
  /// Stages read a copy of each input that is `copied`, which is made before any result is written.
  Lowering(const ir::Graph& graph, const ir::Signature& signature, const std::set<ir::BufferId>& copied = {});

  ir::BufferId add_workspace(std::string name, DType dtype, const Sizes& shape);
  bool is_output(ir::BufferId buffer) const { return std::ranges::count(outputs, buffer, &Output::buffer) > 0; }
  /// The buffer itself, unless it is `retyped`.
  ir::BufferId memory_of(ir::BufferId buffer) const { return retyped.contains(buffer) ? retyped.at(buffer) : buffer; }

  const ir::Graph& graph;
  const ir::Signature& signature;

  std::vector<ir::Buffer> buffers;               // the signature's, then workspace
  std::vector<ir::BufferId> inputs;              // where each input is read from
  std::map<ir::NodeId, ir::BufferId> stored;     // nodes that some stage writes out whole, in their compute dtype
  std::map<ir::NodeId, ir::BufferId> rounded;    // and in their declared dtype
  std::map<ir::BufferId, ir::BufferId> retyped;  // buffers that are another's memory, read as another dtype

  ir::NodeSet reduced;                                               // reductions that some stage computes
  std::map<ir::NodeId, std::vector<ir::BufferId>> operand_partials;  // as `partials`, for reductions of operands

  std::map<ir::NodeId, transforms::IndexedWrite> writes;  // outputs that store only the places that their indices name

  /// By the indices' node, their extents before, along and after the scatter's dimension, the scatter's extent there,
  /// and its kind.
  std::map<std::tuple<ir::NodeId, Sizes, ir::NodeKind>, KeyIndex> key_indices;
  std::map<ir::NodeId, Selection> selections;  // top-ks that a loop stage has stored
  std::set<ir::BufferId> placed_results;       // those that some stage writes, or is about to
  std::vector<std::string> splits;             // each reason why an accumulator-sized intermediate is stored
  std::vector<std::string> intermediates;      // each value that is stored for a later kernel, and why

  std::vector<bool> behind_peaks;  // see peaks.hpp. The first segment finds them
};

/// Lets a lowering go back to how it is now. It only counts the buffers and notes, of which a deep function has
/// thousands, so those that are there already must not change meanwhile.
class Checkpoint {
 public:
  explicit Checkpoint(Lowering& lowering);

  void restore() const;
  bool has_buffer(ir::BufferId buffer) const { return buffer < buffer_count_; }

 private:
  Lowering& lowering_;
  std::function<void()> restore_tables_;
  int buffer_count_;
  int split_count_;
  int intermediate_count_;
};

/// Step one, for each segment in turn. Gives its outputs their memory, and finds its product's operands.
void begin_segment(Lowering& lowering, const transforms::Segment& segment, const OperandSupport& support);

/// Asks the copy pass where each of a product's operands lies, or else how it is decoded. Adds stages that store those
/// which a mainloop can neither load nor decode.
Product locate_operands(Lowering& lowering, ir::NodeId id, const OperandSupport& support);

/// Thrown by step two if a stage's axes do not follow a padded operand's. The operand must then be stored instead.
struct PaddingMisfit {};

/// Thrown by step one or by a target, if one mainloop cannot read all of a product's addends, or if a joint product
/// gains nothing. It must be split.
struct Unsummable {
  ir::NodeId product;
  std::string reason;
};

/// Step two. Puts all that it can into product stages, and has them store what the rest will need. With `general`, it
/// fuses nothing: this is the path that every graph can take, and all fusion is an optimisation over it.
void fuse_into_products(Lowering& lowering, const TileLimits& limits, bool general);

/// How many partial results tiles leave along each axis, if a reduction runs along it.
struct SlotCounts {
  Size rows;
  Size groups;
  Size columns;

  Size total() const { return rows * groups * columns; }
};

inline SlotCounts count_tiles(const ProductStage& stage, const Size& rows, const Size& groups, const Size& width) {
  return {stage.row_tiles(rows), ceil_div(stage.extent(kGroup), groups), ceil_div(stage.extent(kColumn), width)};
}

/// Step three, once a product stage's tile is chosen. Gives each tile's partial results a place.
void assign_slots(Lowering& lowering, ProductStage& stage, const SlotCounts& counts);

/// Has the product's own kernel run the last `count` of the stages before it.
void begin_prologue(Lowering& lowering, int count);

/// Step four. Adds the stages that compute the pending outputs, and the rows' groups if they are needed.
void add_remaining_stages(Lowering& lowering);

/// Step five, once the segment's stages have been taken. Lets later segments read its outputs.
void end_segment(Lowering& lowering, const transforms::Segment& segment);

/// In the place of all five steps, goes on as if the segment had left its outputs. Later segments can then be tried.
void skip_segment(Lowering& lowering, const transforms::Segment& segment);

/// Where a loop stage that computes `node` goes: before the products, if it can.
std::vector<LoopStage>& stages_for(Lowering& lowering, ir::NodeId node);
void add_stage(Lowering& lowering, ir::NodeId node, const ir::Program& program);

/// Adds a loop stage that writes `node` to workspace in its compute dtype, unless one has.
void materialise(Lowering& lowering, ir::NodeId node);

/// The same in its declared dtype. `by_columns` swaps the order of its last two dimensions in memory.
void store_rounded(Lowering& lowering, ir::NodeId node, bool by_columns, const std::string& reason);

/// Workspace for a node, which the report names with `reason`.
ir::BufferId add_intermediate(Lowering& lowering, ir::NodeId id, DType dtype, const std::string& reason);

/// The segment's output that holds all of a node in that dtype. A result serves as well as workspace does.
std::optional<ir::BufferId> output_holding(const Lowering& lowering, ir::NodeId node, DType dtype);

/// A buffer that holds a node in its declared dtype.
ir::BufferId in_memory(Lowering& lowering, ir::NodeId id);

}  // namespace postlude::lowering
