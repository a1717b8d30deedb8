#include "lowering/decoding/block_scales.hpp"

namespace postlude::lowering {

bool is_scaled_by_blocks(const Product& product, int block) {
  const auto is_scaled = [&](const SharedDecoding& decoding) {
    const DType format = decoding->encoding == Encoding::E4M3 ? DType::Float8E4M3 : DType::Float8E5M2;
    const auto is_strided = [](const Packing& packing) { return packing.period() == 1; };
    return decoding->is_float8() && decoding->stored_dtype == format && !decoding->offset && !decoding->bias &&
           std::ranges::all_of(decoding->packings, is_strided) &&
           (!decoding->scale || decoding->scale->k_run % block == 0);
  };
  // The panels of a tile share one instruction, and one way to be scaled.
  const Decoding& first = *product.panels[0].matrix.decoding;
  return product.a.decoding && is_scaled(product.a.decoding) &&
         std::ranges::all_of(product.panels, [&](const Product::Panel& panel) {
           const Decoding& own = *panel.matrix.decoding;
           const auto runs = [](const Decoding& x) {
             return x.scale ? std::pair(x.scale->k_run, x.scale->line_run) : std::pair<int64_t, int64_t>{};
           };
           return is_scaled(panel.matrix.decoding) && own.encoding == first.encoding && runs(own) == runs(first) &&
                  own.along(Coordinate::K).stride == first.along(Coordinate::K).stride &&
                  own.along(Coordinate::Line).stride == first.along(Coordinate::Line).stride;
         });
}

void multiply_unscaled(ProductStage& stage) {
  const auto unscale = [&](Operand& operand) {
    const Decoding& decoding = *stage.block_scales.emplace_back(operand).decoding;
    const auto stride = [&](Coordinate coordinate) { return decoding.along(coordinate).stride / 8; };
    operand = {decoding.buffer,
               decoding.line_in(operand.address) * stride(Coordinate::Line) +
                   decoding.matrix_in(operand.address) * stride(Coordinate::Matrix) + ir::Affine{decoding.origin / 8},
               stride(Coordinate::K)};
  };
  stage.operand_dtype = stage.a.decoding->stored_dtype;
  unscale(stage.a);
  std::ranges::for_each(stage.b, unscale);
}

}  // namespace postlude::lowering
