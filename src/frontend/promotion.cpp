#include "frontend/promotion.hpp"

#include <array>

#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::frontend {
namespace {

using namespace ir;

int category_rank(DType dtype) { return is_floating(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

DType promote(DType x, DType y) {
  if (x == y) return x;
  if (category_rank(x) != category_rank(y)) return category_rank(x) > category_rank(y) ? x : y;
  if (bytes_of(x) < bytes_of(y)) std::swap(x, y);
  if (is_floating(x)) return bytes_of(x) > bytes_of(y) ? x : DType::Float32;
  const bool holds_both =
      info(x).category == info(y).category || (info(x).category == Category::Signed && bytes_of(x) > bytes_of(y));
  if (holds_both) return x;
  return bytes_of(x) == 1 ? DType::Int16 : bytes_of(x) == 2 ? DType::Int32 : DType::Int64;
}

}  // namespace

DType common_dtype(std::span<const Value> operands) {
  std::array<std::optional<DType>, 3> tiers;  // tensors with dimensions, 0-d tensors, numbers
  for (const Value& operand : operands) {
    std::optional<DType>& tier = tiers.at(Trace::is_weak(operand) ? 2 : shape_of(operand).empty() ? 1 : 0);
    tier = promote(tier.value_or(operand.dtype()), operand.dtype());
  }
  if ((tiers[0] || tiers[1]) && tiers[2] == DType::Float64) tiers[2] = Trace::current().default_float();
  std::optional<DType> common;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!common || category_rank(*tier) > category_rank(*common))) common = tier;
  }
  return common.value();
}

Sizes common_shape(std::span<const Value> operands) {
  Sizes common;
  for (const Value& operand : operands) {
    Sizes shape = shape_of(operand);
    if (shape.size() > common.size()) std::swap(shape, common);
    for (std::size_t i = 1; i <= shape.size(); ++i) {
      const Size& extent = shape[shape.size() - i];
      Size& merged = common[common.size() - i];
      if (extent != 1 && merged != 1 && extent != merged) {
        const auto shapes = join(operands, " and ", [](const Value& value) { return to_string(shape_of(value)); });
        throw ArgumentError(text_of("shapes ", shapes, " do not broadcast"));
      }
      if (merged == 1) merged = extent;
    }
  }
  return common;
}

}  // namespace postlude::frontend
