#include <limits>

#include "ir/print.hpp"
#include "lowering/axes.hpp"
#include "lowering/form_product_stage.hpp"
#include "lowering/program_algebra.hpp"
#include "lowering/scalarise.hpp"
#include "lowering/unify_digits.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

constexpr int64_t kAnySpan = std::numeric_limits<int64_t>::max();

// Trying to fuse a reduction takes time in proportion to the whole graph. Past this many tries, or this many that
// failed, the rest are left to loop stages, which keeps planning linear.
constexpr int kMaxReductions = 64;
constexpr int kMaxFailedReductions = 8;

struct Kernel {
  std::vector<Program> pieces;
  ProductStage stage;
};

// Whether two stages should be tried as one: their columns interleave or coincide, or they are twins on different
// matrices of b. Others that lie side by side are segments, and stay apart.
bool belong_together(const ProductStage& x, const ProductStage& y) {
  const bool same_matrix = !(x.panels & y.panels).empty();
  return same_matrix ? x.first_column <= y.last_column && y.first_column <= x.last_column
                     : x.program.extents == y.program.extents;
}

// Replaces the stores of a reduction's terms by stores of what each tile knows about them.
void fold_terms(Program& program, const Node& node, const std::vector<BufferId>& partials) {
  std::map<Affine, std::vector<Term>> terms;
  Store partial;
  for (const Store& store : program.stores) {
    if (store.buffer == partials.front()) {
      terms[store.address].push_back({store.value, -1});
      partial = store;
    } else if (store.buffer == partials.back()) {
      std::ranges::find(terms.at(store.address), -1, &Term::companion)->companion = store.value;
    }
  }
  std::erase_if(program.stores, [&](const Store& store) { return contains(partials, store.buffer); });
  const Axes in_tile = partial.unfinished & kTileAxes;
  partial.over = partial.over - in_tile;
  for (const auto& [address, together] : terms) {
    ProgramAlgebra algebra(program, in_tile, false);
    const Summary summary = Combiner(algebra, compute_dtype(node.dtype)).summarise(node.reduction, together);
    for (int i = 0; i < length(summary); ++i) {
      program.stores.push_back({partials[i], address, summary[i], partial.over, std::nullopt, partial.unfinished});
    }
  }
}

// Reductions of the same terms may summarise them alike in part, as a maximum and a shifted sum do. One copy serves.
void share_partials(Program& program, std::map<NodeId, std::vector<BufferId>>& partials) {
  using Contents = std::vector<std::tuple<Affine, ValueId, Axes>>;
  std::map<Contents, BufferId> holders;
  for (auto& [node, buffers] : partials) {
    for (BufferId& buffer : buffers) {
      Contents contents;
      for (const Store& store : program.stores) {
        if (store.buffer == buffer) contents.emplace_back(store.address, store.value, store.unfinished);
      }
      if (contents.empty()) continue;
      const auto [holder, fresh] = holders.try_emplace(contents, buffer);
      if (!fresh) std::erase_if(program.stores, [&](const Store& store) { return store.buffer == buffer; });
      buffer = holder->second;
    }
  }
}

class Fuser {
 public:
  Fuser(Lowering& lowering, const TileLimits& limits)
      : lowering_(lowering),
        graph_(lowering.graph),
        limits_(limits),
        unreduced_(graph_.descendants({*lowering.accumulator}, [](const Node& node) {
          return node.kind != NodeKind::Reduce && !node.is_single_gather();
        })) {}

  void fuse_outputs() {
    // Full outputs go first, since they may widen the tile to a span that the reduced ones can then use too.
    for (const bool full : {true, false}) {
      for (const Output& output : lowering_.outputs) {
        if (unreduced_[output.node] != full) continue;
        const bool needs_product = lowering_.from_accumulator[output.node];
        const auto scalarise = [&] { return scalarise_store(lowering_, output); };
        if (needs_product && attempt(scalarise, full ? kAnySpan : limits_.cheapest_span)) continue;
        lowering_.pending.push_back(output);
        if (needs_product) supply(output.node, text_of(name_of(output), ": ", obstacle_));
      }
    }
    if (!spilled_.empty()) spill(common_source());
  }

  void fuse_nothing() {
    lowering_.pending = lowering_.outputs;
    note_split("the general path was asked for");
    spill(*lowering_.accumulator);
  }

  void finish() {
    for (Kernel& kernel : kernels_) {
      Program& program = kernel.stage.program;
      for (const auto& [node, partials] : lowering_.partials) fold_terms(program, graph_[node], partials);
      share_partials(program, lowering_.partials);
      program = program.transformed(program.extents, {});
      lowering_.products.push_back(std::move(kernel.stage));
    }
  }

 private:
  std::string name_of(const Output& output) const {
    const bool is_result = output.buffer < length(lowering_.signature.buffers);
    return is_result ? text_of("result ", output.buffer - lowering_.signature.result(0)) : text_of("%", output.node);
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

  void place(std::vector<Kernel>& kernels, const Program& piece, const Size& span) const {
    const ProductStage alone = form_product_stage(lowering_, {piece}, limits_, kAnySpan);
    for (Kernel& kernel : kernels) {
      if (!belong_together(kernel.stage, alone)) continue;
      std::vector<Program> pieces = kernel.pieces;
      pieces.push_back(piece);
      try {
        const Size allowed = std::max(span, held_span(kernel.stage, limits_.column_unit));
        kernel = {pieces, form_product_stage(lowering_, pieces, limits_, allowed)};
        return;
      } catch (const Unfusable&) {
        continue;  // the piece gets a product of its own, which costs less than storing the accumulator
      }
    }
    kernels.push_back({{piece}, form_product_stage(lowering_, {piece}, limits_, span)});
  }

  // Places all of the programs that `scalarise` gives, or none.
  template <class Scalarise>
  bool attempt(Scalarise scalarise, const Size& span) {
    try {
      std::vector<Kernel> kernels = kernels_;
      std::vector<LoopStage> without_product;
      for (const Program& piece : scalarise()) {
        if (!accumulator_reads(piece).empty()) {
          place(kernels, piece, span);
        } else if (lowering_.is_output(piece.stores[0].buffer) && reduced_axes(piece).empty()) {
          without_product.push_back(as_loop_stage(piece));
        } else {
          throw Unfusable{"a reduction runs over a concatenation of the accumulator with something else"};
        }
      }
      kernels_ = std::move(kernels);
      lowering_.after.insert(lowering_.after.end(), without_product.begin(), without_product.end());
      return true;
    } catch (const Unfusable& obstacle) {
      obstacle_ = obstacle.reason;
      return false;
    }
  }

  BufferId workspace_for(NodeId id) {
    return lowering_.add_workspace(text_of("%", id), compute_dtype(graph_[id].dtype), graph_[id].shape);
  }

  bool store_whole(NodeId id, const Size& span) {
    const BufferId buffer = workspace_for(id);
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
  void supply(NodeId root, const std::string& reason) {
    std::vector<std::pair<NodeId, std::string>> pending = {{root, reason}};
    while (!pending.empty()) {
      auto [id, why] = std::move(pending.back());
      pending.pop_back();
      const Node& node = graph_[id];
      if (is_aligned(id)) {
        spilled_.insert(id);
        note_split(why);
        continue;
      }
      if (!lowering_.from_accumulator[id] || !supplied_.insert(id).second) continue;
      if (node.kind == NodeKind::Reduce || node.is_single_gather()) {
        if (store_reduction(id)) continue;
        why = text_of(describe(node), ": ", obstacle_);
      }
      for (const NodeId operand : node.operands) pending.emplace_back(operand, why);
    }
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
  std::vector<bool> unreduced_;  // whether a node depends on the accumulator other than through reductions
  std::vector<bool> aligned_;
  std::vector<Kernel> kernels_;
  std::set<NodeId> supplied_;
  std::set<NodeId> spilled_;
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
  Fuser fuser(lowering, limits);
  if (general) {
    fuser.fuse_nothing();
  } else {
    fuser.fuse_outputs();
  }
  fuser.finish();
}

}  // namespace postlude::lowering
