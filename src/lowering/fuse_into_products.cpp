#include "ir/print.hpp"
#include "lowering/epilogues.hpp"
#include "lowering/scalarise.hpp"
#include "lowering/top_k.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Trying to fuse a reduction takes time in proportion to the whole graph. Past this many tries, or this many that
// failed, the rest are left to loop stages, which keeps planning linear.
constexpr int kMaxReductions = 64;
constexpr int kMaxFailedReductions = 8;

// Whether a node gathers or scatters whole rows of its first operand.
bool moves_rows(const Graph& graph, const Node& node) {
  if (node.kind != NodeKind::Scatter && (node.kind != NodeKind::Gather || node.is_single_gather())) return false;
  const Node& indices = graph[node.operands[1]];
  const Sizes& shape = indices.kind == NodeKind::Broadcast ? graph[indices.operands[0]].shape : indices.shape;
  return node.dims[0] < length(shape) - 1 && shape.back() == 1;
}

// A value that a loop stage reads.
struct Need {
  NodeId node;
  std::string reason;
  bool is_moved = false;  // whether it is read through a gather or a scatter of its rows
};

// Decides what a product's epilogues store: each output if they can, and otherwise the least that loop stages need.
class Fuser {
 public:
  Fuser(Lowering& lowering, const TileLimits& limits, Epilogues& epilogues)
      : lowering_(lowering),
        graph_(lowering.graph),
        limits_(limits),
        epilogues_(epilogues),
        unreduced_(graph_.descendants({*lowering.accumulator}, [&](const Node& node) {
          return node.kind != NodeKind::Reduce && !node.is_single_gather() && !lowering.graph.is_top_k(node);
        })) {}

  void fuse_outputs() {
    // Full outputs go first, since they may widen the tile to a span that the reduced ones can then use too.
    for (const bool full : {true, false}) {
      for (const Output& output : lowering_.outputs) {
        if (unreduced_[output.node] != full) continue;
        if (output.is_beside && epilogues_.add_beside(output)) continue;
        const bool needs_product = lowering_.from_accumulator[output.node];
        const auto scalarise = [&] { return scalarise_store(lowering_, output); };
        if (needs_product && may_fuse(output) && attempt(scalarise, full ? kAnySpan : limits_.cheapest_span)) continue;
        lowering_.pending.push_back(output);
        if (needs_product) supply({output.node, text_of(name_of(output), ": ", obstacle_)});
      }
    }
    supply_moved_outputs();
    if (spilled_.empty()) return;
    if (spills_only_rows_) return spill_rows(common_source());
    for (const std::string& reason : row_reasons_) note_split(reason);
    spill(common_source());
  }

  void fuse_nothing() {
    lowering_.pending = lowering_.outputs;
    note_split("the general path was asked for");
    spill(*lowering_.accumulator);
  }

 private:
  std::string name_of(const Output& output) const {
    const bool is_result = output.buffer < length(lowering_.signature.buffers);
    return is_result ? text_of("result ", output.buffer - lowering_.signature.result(0)) : text_of("%", output.node);
  }

  bool may_fuse(const Output& output) {
    const auto write = lowering_.writes.find(output.node);
    if (write == lowering_.writes.end()) return true;
    if (write->second.is_last) {
      obstacle_ = "it is written through indices last, as the function also reads it or assigns to it twice";
      return false;
    }
    obstacle_ = "its indices come from the product";
    return !lowering_.from_accumulator[graph_[output.node].operands[1]];
  }

  void note_split(const std::string& reason) {
    if (!contains(lowering_.splits, reason)) lowering_.splits.push_back(reason);
  }

  // Whether a node is the accumulator, or is computed from it element by element.
  bool is_aligned(NodeId id) {
    for (NodeId next = length(aligned_); next <= id; ++next) {
      const Node& node = graph_[next];
      const auto fits = [&](NodeId operand) { return aligned_[operand] || !lowering_.from_accumulator[operand]; };
      aligned_.push_back(next == lowering_.accumulator || (node.is_elementwise() && lowering_.from_accumulator[next] &&
                                                           std::ranges::all_of(node.operands, fits)));
    }
    return aligned_[id];
  }

  // Places all of the programs that `scalarise` gives, or none.
  template <class Scalarise>
  bool attempt(Scalarise scalarise, const Size& span) try {
    epilogues_.add(scalarise(), span);
    return true;
  } catch (const Unfusable& obstacle) {
    obstacle_ = obstacle.reason;
    return false;
  }

  BufferId workspace_for(NodeId id) {
    return lowering_.add_workspace(text_of("%", id), compute_dtype(graph_[id].dtype), graph_[id].shape);
  }

  bool store_whole(NodeId id, const Size& span) { return store_whole(id, span, workspace_for(id)); }

  bool store_whole(NodeId id, const Size& span, BufferId buffer) {
    const auto scalarise = [&] {
      return graph_[id].is_single_gather() ? std::vector{scalarise_gather(lowering_, id, buffer)}
                                           : scalarise_store(lowering_, {id, buffer});
    };
    if (!attempt(scalarise, span)) return false;
    lowering_.stored[id] = buffer;
    return true;
  }

  bool store_partials(NodeId id) {
    const Node& node = graph_[id];
    const Node& operand = graph_[node.operands[0]];
    const Size count = element_count(node.shape);
    std::vector<BufferId> partials;
    for (const DType type :
         summary_types(node.reduction, compute_dtype(operand.dtype),
                       position_type(element_count(operand.shape) / count), compute_dtype(node.dtype))) {
      partials.push_back(lowering_.add_workspace(text_of("partials of %", id), type, {1, count}));
    }
    if (!attempt([&] { return std::vector{scalarise_terms(lowering_, id, partials)}; }, limits_.cheapest_span))
      return false;
    lowering_.partials[id] = partials;
    return true;
  }

  bool store_candidates(NodeId top) {
    const Node& node = graph_[top];
    const Candidates made{
        lowering_.add_workspace(text_of("candidates for %", top), compute_dtype(graph_[node.operands[0]].dtype), {1}),
        lowering_.add_workspace(text_of("positions of candidates for %", top), DType::Int32, {1}),
        element_count(node.shape) / node.shape[node.dims[0]]};
    if (!attempt([&] { return std::vector{scalarise_candidates(lowering_, top, made)}; }, kAnySpan)) return false;
    lowering_.candidates[top] = made;
    return true;
  }

  bool store_reduction(NodeId id) {
    if (failed_reductions_ == kMaxFailedReductions || ++reductions_ > kMaxReductions) {
      obstacle_ = "the epilogue has too many reductions to try fusing each";
      return false;
    }
    if (store_whole(id, limits_.cheapest_span) || (!graph_[id].is_single_gather() && store_partials(id))) return true;
    ++failed_reductions_;
    return false;
  }

  // Has product stages store what a loop stage needs in order to compute `root`: reductions if that will do, and
  // else the elements themselves.
  void supply(const Need& root) {
    std::vector<Need> pending = {root};
    while (!pending.empty()) {
      Need need = std::move(pending.back());
      pending.pop_back();
      const NodeId id = need.node;
      const Node& node = graph_[id];
      if (!lowering_.from_accumulator[id]) continue;
      if (need.is_moved && id != root.node && output_holding(lowering_, id, node.dtype)) {
        moved_outputs_.push_back(std::move(need));
        continue;
      }
      if (is_aligned(id)) {
        spilled_.insert(id);
        spills_only_rows_ = spills_only_rows_ && need.is_moved;
        need.is_moved ? row_reasons_.push_back(need.reason) : note_split(need.reason);
        continue;
      }
      if (!supplied_.emplace(id, need.is_moved).second) continue;
      if (graph_.is_top_k(node) && node.kind == NodeKind::Gather) {
        pending.push_back({node.operands[1], need.reason});
        continue;
      }
      if (node.kind == NodeKind::TopK) {
        if (lowering_.candidates.contains(id) || store_candidates(id)) continue;
        need = {id, text_of(describe(node), ": ", obstacle_)};
      } else if (node.kind == NodeKind::Reduce || node.is_single_gather()) {
        if (lowering_.stored.contains(id) || lowering_.partials.contains(id) || store_reduction(id)) continue;
        need = {id, text_of(describe(node), ": ", obstacle_)};
      }
      for (int position = 0; position < length(node.operands); ++position)
        pending.push_back(
            {node.operands[position], need.reason, need.is_moved || (position == 0 && moves_rows(graph_, node))});
    }
  }

  // Rows are moved from an output that holds them, if a product stage writes it. That is known only once every output
  // has been tried.
  void supply_moved_outputs() {
    while (!moved_outputs_.empty()) {
      const Need need = std::move(moved_outputs_.back());
      moved_outputs_.pop_back();
      const BufferId buffer = output_holding(lowering_, need.node, graph_[need.node].dtype).value();
      const bool is_coarse = bytes_of(graph_[need.node].dtype) == 1 && is_floating(graph_[need.node].dtype);
      if (is_coarse || std::ranges::count(lowering_.pending, buffer, &Output::buffer) > 0) {
        supply(need);
      } else {
        lowering_.stored.try_emplace(need.node, buffer);
      }
    }
  }

  // The last value on the way to `id` that plain code holds in 16 bits, if only float32 comes after it.
  std::optional<NodeId> narrow_source(NodeId id) const {
    for (NodeId later = *lowering_.accumulator; later < graph_.node_count(); ++later) {
      if (graph_[later].is_out_dtype && lowering_.from_accumulator[later]) return std::nullopt;
    }
    while (!is_floating(graph_[id].dtype) || bytes_of(graph_[id].dtype) != 2) {
      if (graph_[id].dtype != DType::Float32) return std::nullopt;
      NodeSet sources;
      for (const NodeId operand : graph_[id].operands) {
        if (lowering_.from_accumulator[operand]) sources.insert(operand);
      }
      if (sources.size() != 1) return std::nullopt;
      id = *sources.begin();
    }
    return id;
  }

  // No tile could hold the rows that meet in a gather or a scatter, so storing them is no failure to fuse.
  void spill_rows(NodeId source) {
    const std::optional<NodeId> narrow = narrow_source(source);
    for (const NodeId id : {narrow.value_or(source), *lowering_.accumulator}) {
      if (lowering_.stored.contains(id)) return;
      const DType dtype = narrow ? graph_[id].dtype : compute_dtype(graph_[id].dtype);
      const std::optional<BufferId> held = output_holding(lowering_, id, dtype);
      if (held && std::ranges::count(lowering_.pending, *held, &Output::buffer) == 0) {
        lowering_.stored[id] = *held;
        return;
      }
      if (store_whole(id, kAnySpan, add_intermediate(lowering_, id, dtype, "its rows are gathered or scattered")))
        return;
      lowering_.intermediates.pop_back();
    }
    expect(false, "the accumulator itself can be stored");
  }

  // The last node from which all that is to be spilled can be computed, so that one intermediate serves.
  NodeId common_source() {
    while (spilled_.size() > 1) {
      for (const NodeId operand : graph_[spilled_.extract(*spilled_.rbegin()).value()].operands) {
        if (lowering_.from_accumulator[operand]) spilled_.insert(operand);
      }
    }
    return *spilled_.begin();
  }

  // An argument's layout may keep even an elementwise function out of a grouped product.
  void spill(NodeId id) {
    if (store_whole(id, kAnySpan)) return;
    expect(store_whole(*lowering_.accumulator, kAnySpan), "the accumulator itself can be stored");
  }

  Lowering& lowering_;
  const Graph& graph_;
  TileLimits limits_;
  Epilogues& epilogues_;
  std::vector<bool> unreduced_;  // whether a node depends on the accumulator other than through reductions
  std::vector<bool> aligned_;
  std::set<std::pair<NodeId, bool>> supplied_;
  std::set<NodeId> spilled_;
  bool spills_only_rows_ = true;  // whether all that is spilled is only gathered or scattered, a row at a time
  std::vector<std::string> row_reasons_;
  std::vector<Need> moved_outputs_;
  int reductions_ = 0;
  int failed_reductions_ = 0;
  std::string obstacle_;  // why the last attempt failed
};

}  // namespace

void fuse_into_products(Lowering& lowering, const TileLimits& limits, bool general) {
  if (!lowering.accumulator) {
    lowering.pending = lowering.outputs;
    return;
  }
  Epilogues epilogues(lowering, limits);
  Fuser fuser(lowering, limits, epilogues);
  if (general) {
    fuser.fuse_nothing();
  } else {
    fuser.fuse_outputs();
  }
  epilogues.finish();
}

}  // namespace postlude::lowering
