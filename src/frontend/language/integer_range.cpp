#include "frontend/language/integer_range.hpp"

#include <algorithm>
#include <cmath>

#include "frontend/trace.hpp"

namespace postlude::language {

void IntegerRange::note(const Datum& result) {
  if (result.is_run_time_number() && ir::is_integer(result.value().dtype()))
    magnitude_of(frontend::Trace::current().node_of(result.value()));
}

double IntegerRange::magnitude_of(ir::NodeId id) {
  if (const auto known = magnitudes_.find(id); known != magnitudes_.end()) return known->second;
  const ir::Node& node = frontend::Trace::current().graph()[id];
  if (!ir::is_integer(node.dtype)) return 1;  // a bool
  if (node.kind == ir::NodeKind::Constant) return std::fabs(static_cast<double>(node.value.integer()));
  if (node.operands.empty()) return kSmallInteger;
  const double x = magnitude_of(node.operands.front());
  const double y = magnitude_of(node.operands.back());
  double magnitude = 0;
  for (const ir::NodeId operand : node.operands) magnitude += magnitude_of(operand);  // enough for most operations
  if (node.kind == ir::NodeKind::Pointwise) {
    if (node.op == ir::Op::Mul) magnitude = x * y;
    if (node.op == ir::Op::Pow) magnitude = std::pow(x, y);
    if (node.op == ir::Op::ShiftLeft) magnitude = x * std::exp2(y);
  }
  verdict_ = std::max(verdict_, magnitude < 0x1p63 ? IntegersFit::IfArgumentsAreSmall : IntegersFit::NotSurely);
  return magnitudes_[id] = magnitude;
}

}  // namespace postlude::language
