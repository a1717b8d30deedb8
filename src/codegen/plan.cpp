#include "codegen/plan.hpp"

#include "codegen/workspace.hpp"
#include "lowering/aliasing.hpp"
#include "lowering/decoding/arrange_products.hpp"
#include "lowering/join_by_rows.hpp"
#include "lowering/joint_products.hpp"
#include "lowering/top_k.hpp"
#include "support/invariant.hpp"
#include "support/progress.hpp"
#include "support/stack.hpp"
#include "support/text.hpp"
#include "transforms/addends.hpp"
#include "transforms/joint_products.hpp"

namespace postlude::codegen {
namespace {

using namespace ir;
using namespace lowering;

// Lowering recurses at each layout operation and reduction, and a graph may be one long chain of them.
constexpr std::size_t kStackBytesPerNode = 16 << 10;

int longest_chain(const Graph& graph) {
  std::vector<int> lengths(graph.node_count(), 1);
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    for (const NodeId operand : graph[id].operands) lengths[id] = std::max(lengths[id], lengths[operand] + 1);
  }
  return std::ranges::max(lengths);
}

NodeSet last_writes(const transforms::IndexedWrites& writes) {
  NodeSet last;
  for (const auto& [id, write] : writes.by_node) {
    if (write.is_last) last.insert(id);
  }
  return last;
}

class Planner {
 public:
  Planner(const Graph& graph, const Signature& signature, const Target& target, bool general)
      : writes_(transforms::find_indexed_writes(graph, signature)),
        signature_(signature),
        target_(target),
        general_(general),
        segments_(transforms::partition(writes_.graph, true, last_writes(writes_))) {}

  /// An attempt may find that an input must be copied, and then the next one does that. Only another graph can mend
  /// a sum of products, so the plan is of no use if any of those are returned.
  std::vector<Unsummable> run() {
    while (!attempt()) {
    }
    return unsummable_;
  }

  Plan plan;
  std::vector<MemoryUse> stages;  // in the order that they run

 private:
  bool attempt() {
    plan = {};
    stages.clear();
    carried_splits_ = 0;
    Lowering lowering(writes_.graph, signature_, copied_);
    lowering.writes = writes_.by_node;
    Progress progress("planning products", length(segments_));
    for (int segment = 0; segment < length(segments_); ++segment) {
      while (!attempt_segment(lowering, segment)) {
      }
      progress.advance();
    }
    if (!unsummable_.empty()) return true;
    const std::size_t copies = copied_.size();
    for (const auto& [input, result] : signature_.aliases) {
      if (!can_share_memory(lowering, stages, input, result)) copied_.insert(input);
    }
    for (Launch& launch : plan.launches) launch.parameters.redirect(lowering.retyped);
    plan.buffers = std::move(lowering.buffers);
    plan.splits = std::move(lowering.splits);
    plan.intermediates = std::move(lowering.intermediates);
    plan.intermediates.insert(plan.intermediates.end(), writes_.missed.begin(), writes_.missed.end());
    for (const auto& [id, write] : writes_.by_node) plan.partly_written.insert(write.buffer);
    return copied_.size() == copies;
  }

  // An obstacle costs only its own segment's work, as every layer of a deep function may meet the same one. They all
  // arise before the segment has added to the plan.
  bool attempt_segment(Lowering& lowering, int segment) {
    const Checkpoint start(lowering);
    try {
      plan_segment(lowering, segment);
      return true;
    } catch (const PaddingMisfit&) {
      unpadded_.insert(segment);
    } catch (const RangesApart&) {
      apart_.insert(segment);
    } catch (const Undecodable& obstacle) {
      expect(undecoded_.emplace(segment, obstacle.reason).second, "a stored operand is not decoded");
    } catch (const Unsummable& obstacle) {
      unsummable_.push_back(obstacle);
      start.restore();
      skip_segment(lowering, segments_[segment]);
      return true;
    }
    start.restore();
    return false;
  }

  void plan_segment(Lowering& lowering, int segment) {
    OperandSupport support = general_ ? OperandSupport{} : target_.operand_support();
    support.pads = support.pads && !unpadded_.contains(segment);
    if (undecoded_.contains(segment))
      support.objection_to_decoding = [&](const Product&) { return undecoded_.at(segment); };
    begin_segment(lowering, segments_[segment], support);
    const int earlier_splits = length(lowering.splits);
    fuse_into_products(lowering, lowering.accumulator ? target_.limits(lowering.product) : TileLimits{}, general_);
    require_gain_from_joining(lowering, earlier_splits);
    std::vector<Ranges> launches = group_into_launches(
        lowering, [&](const Ranges& ranges) { return !apart_.contains(segment) && target_.may_share_launch(ranges); });
    std::vector<Launch> products;
    lowering.products.clear();
    // Whatever is put in front of the products from now on could otherwise need the prologue's results.
    lowering.may_have_prologue = !general_ && launches.size() == 1 && lowering.row_groups.empty();
    for (Ranges& ranges : launches) {
      products.push_back(ranges.size() > 1 ? target_.plan_ranges(lowering, ranges)
                                           : target_.plan_product(lowering, ranges[0]));
      std::ranges::copy(ranges, std::back_inserter(lowering.products));
    }
    for (const ProductStage& stage : lowering.products) plan.product_elements += stage.element_count();
    add_remaining_stages(lowering);
    add_load_kinds(lowering, plan.loads);

    const int own_splits = length(lowering.splits) - earlier_splits;
    if (lowering.before.empty() && !lowering.prologue.empty()) excuse_carried_splits(lowering, earlier_splits);
    add_loops(lowering, lowering.before);
    for (const LoopStage& stage : lowering.prologue) stages.push_back({stage.program});
    for (int i = 0; i < length(products); ++i) {
      if (!lowering.prologue.empty()) products[i].description += ", with a prologue";
      std::vector<MemoryUse> ranges;
      std::ranges::transform(launches[i], std::back_inserter(ranges), memory_use_of);
      add(lowering, std::move(products[i]), ranges, "product");
    }
    // The next product's kernel may be able to run these first. Those that subtract a peak must be printed as their own
    // segment's are.
    std::vector<LoopStage> carried;
    if (segment + 1 < length(segments_) && !lowering.subtracts_peak) carried.swap(lowering.after);
    carried_splits_ = carried.empty() ? 0 : own_splits;
    add_loops(lowering, lowering.after);
    end_segment(lowering, segments_[segment]);
    lowering.before = std::move(carried);
  }

  // A stored product is no split if the next product's prologue does all that is left, as that takes no further kernel.
  void excuse_carried_splits(Lowering& lowering, int end) const {
    const auto last = lowering.splits.begin() + end;
    for (const std::string& reason : std::span(last - carried_splits_, last))
      lowering.intermediates.push_back("a product, which a prologue finishes: " + reason);
    lowering.splits.erase(last - carried_splits_, last);
  }

  void add_loops(Lowering& lowering, std::span<const LoopStage> loops) {
    while (!loops.empty()) loops = loops.subspan(add_first_loops(lowering, loops));
  }

  // Adds one kernel, for as many of the first stages as can share it, and returns how many that is.
  int add_first_loops(Lowering& lowering, std::span<const LoopStage> loops) {
    for (int count = general_ ? 1 : std::min(length(loops), kMostJoinedStages); count > 1; --count) {
      const std::optional<LoopStage> joined = join_by_rows(lowering, loops.first(count));
      if (std::optional<Launch> launch = joined ? target_.plan_rows(lowering, *joined) : std::nullopt) {
        add(lowering, std::move(*launch), {MemoryUse{joined->program}}, "loop");
        return count;
      }
    }
    add_loop(lowering, loops[0]);
    return 1;
  }

  void add_loop(Lowering& lowering, const LoopStage& stage) {
    add(lowering, target_.plan_loop(lowering, stage), {MemoryUse{stage.program}},
        find_opcode(stage.program, Opcode::TopK) ? "topk" : "loop");
    if (const std::optional<KeyIndex>& index = stage.key_index) {
      plan.launches.back().description = text_of(index->order ? "sort" : "index", ", writing ",
                                                 lowering.buffers[index->order.value_or(index->by_key)].name);
    }
  }

  void add(const Lowering& lowering, Launch launch, const std::vector<MemoryUse>& ranges, std::string_view kind) {
    std::vector<std::string> written;
    for (const MemoryUse& stage : ranges) {
      for (const Store& store : stages.emplace_back(stage).program.stores) {
        const std::string name = lowering.buffers[store.buffer].name + (store.offset ? " at its indices" : "");
        if (!contains(written, name)) written.push_back(name);
      }
    }
    if (ranges.size() > 1) launch.description += text_of(", ", ranges.size(), " ranges of columns");
    launch.description =
        text_of(kind, launch.description.empty() ? "" : " (" + launch.description + ")", ", writing ", join(written));
    plan.launches.push_back(std::move(launch));
  }

  transforms::IndexedWrites writes_;
  const Signature& signature_;
  const Target& target_;
  bool general_;
  std::vector<transforms::Segment> segments_;
  std::set<BufferId> copied_;             // inputs that a result would overwrite too early
  std::set<int> unpadded_;                // segments whose padded operands are stored
  std::set<int> apart_;                   // segments whose ranges of columns each have a launch
  std::map<int, std::string> undecoded_;  // segments whose decoded operands are stored, and why
  std::vector<Unsummable> unsummable_;
  int carried_splits_ = 0;  // the last segment's, if it left its loops for this one to run
};

// Gives each member of the joint products among them a product of its own or, if there are none, each addend.
Graph taken_apart(const Graph& graph, const std::vector<Unsummable>& obstacles, std::vector<std::string>& joint_reasons,
                  std::vector<std::string>& sum_reasons) {
  const auto is_joint = [&](const Unsummable& obstacle) { return transforms::is_joint(graph[obstacle.product]); };
  const bool has_joint = std::ranges::any_of(obstacles, is_joint);
  NodeSet products;
  for (const Unsummable& obstacle : obstacles) {
    if (is_joint(obstacle) != has_joint) continue;
    products.insert(obstacle.product);
    (has_joint ? joint_reasons : sum_reasons).push_back(obstacle.reason);
  }
  return has_joint ? transforms::separate_members(graph, products) : transforms::split_addends(graph, products);
}

}  // namespace

Plan make_plan(const Graph& graph, const Signature& signature, const Target& target, bool general,
               const transforms::Dump& dump) {
  std::optional<Graph> arranged;
  std::optional<Planner> planned;
  sizes::GuardScope& scope = sizes::GuardScope::current();
  run_with_stack(kStackBytesPerNode * longest_chain(graph), [&] {
    scope.lend([&] {
      std::vector<std::string> apart;
      arranged = general ? graph : transforms::join_products(arrange_products(graph, signature), apart);
      std::vector<std::string> split;
      for (;;) {
        const std::vector<Unsummable> obstacles = planned.emplace(*arranged, signature, target, general).run();
        if (obstacles.empty()) break;
        arranged = taken_apart(*arranged, obstacles, apart, split);
      }
      std::vector<std::string>& notes = planned->plan.intermediates;
      for (const std::string& reason : split) notes.push_back("a product that is added to another: " + reason);
      for (const std::string& reason : apart) notes.push_back("a product that meets another: " + reason);
    });
  });
  Planner& planner = planned.value();
  for (int i = 0; dump && i < length(planner.stages); ++i)
    dump("stage", to_text(planner.stages[i].program, planner.plan.buffers));
  place_workspace(planner.plan, length(signature.buffers));
  return std::move(planner.plan);
}

}  // namespace postlude::codegen
