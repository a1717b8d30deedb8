#include "targets/cpu/schedule/groups.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;

// Half as much again as the average, since a group that just overflows its tile or its block pays for a second one.
Size generous_share(const Size& extent, const Size& groups) {
  return min(extent, ceil_div(3 * ceil_div(extent, max(groups, 1)), 2));
}

}  // namespace

Size busy_groups(const ProductStage& stage) {
  return stage.ends ? max(min(stage.extent(kFirstBatch), stage.extent(kRow)), 1) : 1;
}

bool has_few_rows(const ProductStage& stage, const Size& most) {
  return stage.extent(kRow) <= most * (stage.ends ? stage.extent(kFirstBatch) : 1);
}

Size planned_rows(const ProductStage& stage) {
  return stage.ends ? generous_share(stage.extent(kRow), stage.extent(kFirstBatch)) : stage.extent(kRow);
}

Size planned_k(const ProductStage& stage) {
  return stage.k_groups ? generous_share(stage.k_extent, stage.k_groups->count) : stage.k_extent;
}

}  // namespace postlude::codegen::cpu
