#include "export/cutlass/lower.hpp"

#include <limits>

#include "ir/print.hpp"
#include "support/text.hpp"
#include "transforms/addends.hpp"

namespace postlude::exporting::cutlass {
namespace {

using namespace ir;
using namespace lowering;

// Any reduction that is used again seems to fit, so that it is refused for what it is. No other is finished in a tile.
const TileLimits kLimits{1, std::numeric_limits<int64_t>::max(), kMaxParts};

void require_one_product(const Lowering& lowering) {
  if (!lowering.splits.empty()) throw refusal(lowering.splits.front());
  if (lowering.products.empty()) throw refusal("no result needs any element of the product");
  if (lowering.products.size() > 1) throw refusal("ranges of the product have different epilogues or layouts");
  const ProductStage& stage = lowering.products.front();
  if (stage.parts() > 1)
    throw refusal(text_of("one element needs ", stage.parts(), " columns of the product, and a visitor sees one"));
  if (!stage.whole.empty()) throw refusal("a reduction is used again, and a visitor can only store one");
  if (stage.extent(kGroup) > 1) throw refusal("it treats the columns as groups, and a visitor has one stride for them");
  if (stage.batch_rank() > 1) throw refusal("it has several batch dimensions that one stride cannot walk");
}

void require_plain_reductions(const Lowering& lowering) {
  for (const auto& [id, totals] : lowering.partials) {
    const Node& node = lowering.graph[id];
    if (!contains(std::array{Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min}, node.reduction))
      throw refusal(text_of(name_of(node.reduction), " carries more than one number from tile to tile"));
  }
  for (const Store& store : lowering.products.front().program.stores) {
    if (store.when) throw refusal("it picks elements of the product by index");
  }
}

void require_light_finishing(const Lowering& lowering) {
  if (!lowering.retyped.empty()) throw refusal("it views an argument as another dtype");
  if (!lowering.before.empty()) throw refusal("an argument needs a kernel of its own before the product");
  if (!lowering.intermediates.empty()) throw refusal("it gathers or scatters rows of the product");
  for (const LoopStage& stage : lowering.after) {
    if (stage.key_index) throw refusal("it scatters by an index");
    if (length(stage.program.extents) > stage.rank)
      throw refusal("it reduces something other than the product's own elements");
  }
}

// A visitor loads a tile before it stores it, and nothing else is ordered.
void require_safe_aliases(const Lowering& lowering) {
  const Program& product = lowering.products.front().program;
  for (const auto& [argument, result] : lowering.signature.aliases) {
    const auto check = [&, argument = argument, result = result](const Program& program) {
      for (ValueId id = 0; id < program.value_count(); ++id) {
        if (program[id].opcode != Opcode::Load || program[id].buffer != argument) continue;
        const auto overwrites = [&](const Store& store) {
          return store.buffer == result && store.address == program[id].index;
        };
        if (std::ranges::none_of(program.stores, overwrites))
          throw refusal(lowering.buffers[argument].name + " is updated in place, and also read at other elements");
      }
    };
    check(product);
    for (const LoopStage& stage : lowering.after) check(stage.program);
  }
}

}  // namespace

Lowering lower(const Graph& graph, const Signature& signature) {
  const std::vector<transforms::Segment> segments = transforms::partition(graph, false);
  if (segments.size() > 1 ||
      (segments[0].product && transforms::addends_of(graph, graph[*segments[0].product]).size() > 1))
    throw refusal("it has several products");
  if (segments[0].product && graph[*segments[0].product].is_grouped()) throw refusal("its product is grouped");
  for (const NodeId id : graph.canonical_order(graph.results())) {
    if (graph[id].kind == NodeKind::TopK) throw refusal("it takes a topk");
  }
  Lowering lowering(graph, signature);
  begin_segment(lowering, segments.front(), {});
  if (lowering.product.panels.size() > 1) throw refusal("its b is several matrices");
  fuse_into_products(lowering, kLimits, false);
  require_one_product(lowering);
  require_plain_reductions(lowering);
  add_remaining_stages(lowering);
  require_light_finishing(lowering);
  require_safe_aliases(lowering);
  return lowering;
}

}  // namespace postlude::exporting::cutlass
