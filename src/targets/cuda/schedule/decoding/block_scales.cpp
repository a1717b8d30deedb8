#include "targets/cuda/schedule/decoding/block_scales.hpp"

#include <numeric>
#include <utility>

#include "targets/cuda/schedule/decoding/packed_boxes.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kMostSteps = 8;
constexpr int kMostEntries = 4 * 32;  // in a table, since each lane holds its share in registers while they load

}  // namespace

std::optional<BlockScales> plan_block_scales(const ProductStage& stage, const Tiling& tiling) {
  BlockScales scales;
  if (stage.block_scales.empty()) return scales;
  const auto plan = [](const Operand& operand, const WarpLines& lines) {
    return plan_factor_table(*operand.decoding, *operand.decoding->scale, FactorTable::Form::Float, lines, kLineBytes)
        .value();
  };
  if (stage.block_scales[0].decoding->scale) {
    scales.rows = plan(stage.block_scales[0], {kSubtileRows * tiling.mma_tiles, 1, 1});
    scales.rows->lines *= std::exchange(scales.rows->line_run, 1);
  }
  const std::span parts = std::span(stage.block_scales).subspan(1);
  if (parts[0].decoding->scale) {
    int64_t alignment = 0;
    for (const Operand& part : parts)
      alignment = std::gcd(alignment, column_alignment(*part.decoding, part.address, tiling));
    // Lanes have different columns among eight, so a run shares a register only if it covers whole eights.
    if (alignment % 8 != 0 || parts[0].address[kColumn] != 1 || parts[0].decoding->scale->line_run % 8 != 0)
      alignment = 1;
    for (const Operand& part : parts)
      scales.parts.push_back(plan(part, {tiling.groups * tiling.width, 1, std::gcd<int64_t>(alignment, tiling.width)}));
  }

  std::vector<FactorTable*> tables;
  if (scales.rows) tables.push_back(&*scales.rows);
  for (FactorTable& table : scales.parts) tables.push_back(&table);
  if (tiling.swapped && !tables.empty()) return std::nullopt;
  scales.steps = kMostSteps;
  for (const FactorTable* table : tables) {
    while (table->varies_along_k() && scales.steps > 1 && table->lines * scales.steps > kMostEntries) scales.steps /= 2;
  }
  for (FactorTable* table : tables) {
    if (table->varies_along_k()) table->ks = scales.steps;
    table->offset = std::exchange(scales.bytes, scales.bytes + table->bytes());
  }
  return scales;
}

}  // namespace postlude::codegen::cuda
