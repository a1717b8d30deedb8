#include "lowering/column_ranges.hpp"

#include "lowering/aliasing.hpp"
#include "lowering/join_by_rows.hpp"
#include "lowering/top_k.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// A kernel takes longer to compile, and more parameters, with each range.
constexpr int kMostRanges = 4;

std::set<BufferId> buffers_read(const Lowering& lowering, const ProductStage& stage) {
  std::set<BufferId> read = loaded_buffers(lowering, stage.program);
  for (const BufferId operand : memory_use_of(stage).operands) read.insert(lowering.memory_of(operand));
  for (const auto& [input, result] : lowering.signature.aliases) {
    if (read.contains(input)) read.insert(result);
  }
  return read;
}

// Stages never store to the same element, as assignments that might are left to loop stages.
bool may_run_in_any_order(const Lowering& lowering) {
  for (const ProductStage& reader : lowering.products) {
    const std::set<BufferId> read = buffers_read(lowering, reader);
    const auto is_read = [&](const Store& store) { return read.contains(store.buffer); };
    for (const ProductStage& writer : lowering.products) {
      if (&writer != &reader && std::ranges::any_of(writer.program.stores, is_read)) return false;
    }
  }
  return true;
}

}  // namespace

std::vector<Ranges> group_into_launches(const Lowering& lowering, const std::function<bool(const Ranges&)>& can_share) {
  const bool are_independent = may_run_in_any_order(lowering);
  std::vector<Ranges> launches;
  for (const ProductStage& stage : lowering.products) {
    const auto takes_it = [&](Ranges ranges) {
      ranges.push_back(stage);
      // A top-k needs its launch to fill workspace first.
      const auto ranks = [](const ProductStage& range) { return has_lists(range.program); };
      return are_independent && std::ranges::none_of(ranges, ranks) && length(ranges) <= kMostRanges &&
             can_share(ranges);
    };
    const auto launch = std::ranges::find_if(launches, takes_it);
    (launch == launches.end() ? launches.emplace_back() : *launch).push_back(stage);
  }
  return launches;
}

}  // namespace postlude::lowering
