#include "backends/cuda/tiling.hpp"

#include "support/text.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace lowering;

constexpr int kMostAccumulatorRegisters = 192;

// Shares out up to `columns` among the parts and groups.
std::optional<Tiling> with_columns(Tiling tiling, const ProductStage& stage, int columns, int unit) {
  const int64_t padded = round_up(stage.extent(kColumn), unit);
  const int64_t least_groups = stage.whole.contains(kGroup) ? stage.extent(kGroup) : 1;
  const int64_t width = std::min(padded, columns / stage.parts() / least_groups / unit * unit);
  if (width == 0 || (stage.whole.contains(kColumn) && width < padded)) return std::nullopt;
  tiling.parts = stage.parts();
  tiling.width = static_cast<int>(width);
  tiling.groups = static_cast<int>(std::min(stage.extent(kGroup), columns / stage.parts() / width));
  return tiling;
}

}  // namespace

std::string Tiling::name() const {
  return text_of(rows(), "x", columns(), ping_pong() ? "p" : hopper ? "c" : "m", cluster);
}

int widest_tile(DType operand_dtype, bool hopper) {
  if (operand_dtype == DType::Float64) return 128;
  return hopper && ir::is_float8(operand_dtype) ? 192 : 256;
}

int accumulator_registers(const Tiling& tiling, DType operand_dtype) {
  // An fp8 product keeps a second set of sums, to promote from.
  const bool doubled = operand_dtype == DType::Float64 || ir::is_float8(operand_dtype);
  return tiling.slabs * tiling.columns() / 2 * (doubled ? 2 : 1);
}

std::vector<Tiling> candidate_tilings(const ProductStage& stage, bool hopper, int column_unit) {
  std::vector<Tiling> candidates;
  for (const int columns : {256, 192, 128, 64, 32}) {
    for (const int warps : {4, 8}) {
      for (const int slabs : {1, 2}) {
        for (int cluster = 1; cluster <= (hopper ? 2 : 1); ++cluster) {
          const std::optional<Tiling> tiling =
              with_columns({hopper, warps, slabs, cluster}, stage, columns, column_unit);
          const bool fits = tiling && accumulator_registers(*tiling, stage.operand_dtype) <= kMostAccumulatorRegisters;
          if (fits && !contains(candidates, *tiling)) candidates.push_back(*tiling);
        }
      }
    }
  }
  return candidates;
}

SlotCounts tile_counts(const ProductStage& stage, const Tiling& tiling) {
  return {ceil_div(stage.extent(kRow), int64_t{tiling.rows()} * tiling.cluster),
          ceil_div(stage.extent(kGroup), tiling.groups), ceil_div(stage.extent(kColumn), tiling.width)};
}

}  // namespace postlude::backends::cuda
