#include "codegen/plan.hpp"

#include "codegen/load_kinds.hpp"
#include "support/stack.hpp"
#include "support/text.hpp"

namespace postlude::codegen {
namespace {

using namespace ir;
using lowering::Lowering;

constexpr int64_t kWorkspaceAlignment = 256;
// Lowering recurses at each layout operation and reduction, and a graph may be one long chain of them.
constexpr std::size_t kStackBytesPerNode = 16 << 10;

// Lowers once, and again with a copy of each argument that a result would overwrite too early.
Lowering lower(const Graph& graph, const Signature& signature, const Target& target, bool general,
               std::vector<Launch>& products) {
  std::set<BufferId> copied;
  while (true) {
    Lowering lowering(graph, signature);
    for (const BufferId argument : copied) read_from_copy(lowering, argument);
    fuse_into_products(lowering, target.limits(lowering.product.operand_dtype), general);
    products.clear();
    for (lowering::ProductStage& stage : lowering.products) products.push_back(target.plan_product(lowering, stage));
    add_remaining_stages(lowering);
    const std::size_t copies = copied.size();
    for (const auto& [argument, result] : signature.aliases) {
      if (!can_share_memory(lowering, argument, result)) copied.insert(argument);
    }
    if (copied.size() == copies) return lowering;
  }
}

void place_workspace(Plan& plan, int first) {
  std::set<BufferId> used;
  for (const Launch& launch : plan.launches) {
    for (const auto& field : launch.parameters.argument_fields()) used.insert(field.buffer);
    for (const auto& field : launch.parameters.tensor_map_fields()) used.insert(field.descriptor.buffer);
  }
  for (BufferId id = first; id < length(plan.buffers); ++id) {
    const Buffer& buffer = plan.buffers[id];
    plan.workspace_at[id] = plan.workspace_bytes;
    if (used.contains(id))
      plan.workspace_bytes += round_up(element_count(buffer.shape) * bytes_of(buffer.dtype), kWorkspaceAlignment);
  }
}

}  // namespace

Plan make_plan(const Graph& graph, const Signature& signature, const Target& target, bool general,
               const transforms::Dump& dump) {
  std::vector<Launch> products;
  std::unique_ptr<const Lowering> lowered;
  run_with_stack(kStackBytesPerNode * graph.node_count(), [&] {
    lowered = std::make_unique<const Lowering>(lower(graph, signature, target, general, products));
  });
  const Lowering& lowering = *lowered;
  Plan plan{lowering.buffers, {}, 0, {}, lowering.splits, load_kinds(lowering)};
  const auto add = [&](Launch launch, const Program& program, const std::string& kind) {
    std::vector<std::string> written;
    for (const Store& store : program.stores) {
      if (!contains(written, plan.buffers[store.buffer].name)) written.push_back(plan.buffers[store.buffer].name);
    }
    launch.description =
        text_of(kind, launch.description.empty() ? "" : " (" + launch.description + ")", ", writing ", join(written));
    if (dump) dump("stage", to_text(program, plan.buffers));
    plan.launches.push_back(std::move(launch));
  };
  for (const lowering::LoopStage& stage : lowering.before)
    add(target.plan_loop(lowering, stage), stage.program, "loop");
  for (int i = 0; i < length(products); ++i) add(std::move(products[i]), lowering.products[i].program, "product");
  for (const lowering::LoopStage& stage : lowering.after) add(target.plan_loop(lowering, stage), stage.program, "loop");
  for (const lowering::ProductStage& stage : lowering.products) {
    plan.product_elements += stage.batch_count() * stage.extent(lowering::kRow) * stage.column_count();
  }
  place_workspace(plan, length(signature.buffers));
  return plan;
}

}  // namespace postlude::codegen
