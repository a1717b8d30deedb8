#include "targets/cpu/schedule/interleaving.hpp"

namespace postlude::codegen::cpu {

using namespace lowering;

Interleaving::Interleaving(const ProductStage& stage) {
  const Operand& first = stage.b[0];
  const auto shares_matrix = [&](const Operand& part) {
    return part.buffer == first.buffer && part.decoding == first.decoding;
  };
  if (stage.parts() == 1 || !std::ranges::all_of(stage.b, shares_matrix) || first.address[kColumn] != stage.parts())
    return;
  Size start = first.address.constant;
  for (const Operand& part : stage.b) start = min(start, part.address.constant);
  std::vector<int> turns(stage.b.size());
  for (int turn = 0; turn < stage.parts(); ++turn) {
    const auto found =
        std::ranges::find(stage.b, start + turn, [](const Operand& part) { return part.address.constant; });
    if (found == stage.b.end()) return;
    turns[found - stage.b.begin()] = turn;
  }
  turns_ = std::move(turns);
}

ProductStage Interleaving::merged(ProductStage stage) const {
  if (turns_.empty()) return stage;
  stage.b = {stage.b[std::ranges::find(turns_, 0) - turns_.begin()]};
  stage.b[0].address.terms[kColumn] = 1;
  stage.program.extents[kColumn] *= period();
  return stage;
}

}  // namespace postlude::codegen::cpu
