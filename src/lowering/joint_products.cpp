#include "lowering/joint_products.hpp"

#include "lowering/operand_copy.hpp"
#include "transforms/joint_products.hpp"

namespace postlude::lowering {

using namespace ir;

void require_unpadded(Lowering& lowering, NodeId product) {
  for (const NodeId operand : lowering.graph[product].operands) {
    const auto found = as_copy(lowering, operand);
    if (const auto* copy = std::get_if<OperandCopy>(&found); copy && copy->stored != lowering.graph[operand].shape)
      throw Unsummable{product, "an operand is padded"};
  }
}

void require_gain_from_joining(const Lowering& lowering, int earlier_splits) {
  if (!lowering.accumulator || !transforms::is_joint(lowering.graph[*lowering.accumulator])) return;
  const NodeId product = *lowering.accumulator;
  if (lowering.stored.contains(product)) {
    const bool has_reason = length(lowering.splits) > earlier_splits;
    throw Unsummable{product, has_reason ? lowering.splits.back() : "a later kernel needs their elements"};
  }
  Size computed = 0;
  for (const ProductStage& stage : lowering.products) computed += stage.element_count();
  if (lowering.products.size() > 1 && computed > element_count(lowering.product.shape))
    throw Unsummable{product, "one would be computed twice"};
}

}  // namespace postlude::lowering
