#include "backends/cuda/tiling.hpp"

#include <array>
#include <bit>

#include "support/text.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace lowering;

constexpr int kMostAccumulatorRegisters = 192;
constexpr int kMostSoloAccumulatorRegisters = 128;
constexpr int kUsefulStageBytes = 16 << 10;
constexpr int kMostDepthBlocks = 4;

constexpr std::array kHopperCrews = {
    Tiling{Crew::Cooperative, 8, 1, 1}, Tiling{Crew::Cooperative, 8, 1, 2}, Tiling{Crew::Cooperative, 8, 2, 1},
    Tiling{Crew::Cooperative, 8, 2, 2}, Tiling{Crew::PingPong, 4, 1, 1},    Tiling{Crew::PingPong, 4, 1, 2},
    Tiling{Crew::PingPong, 4, 2, 1},    Tiling{Crew::PingPong, 4, 2, 2},    Tiling{Crew::Solo, 4, 1, 1},
    Tiling{Crew::Solo, 4, 1, 2},
};
constexpr std::array kOtherCrews = {Tiling{Crew::Warps, 4, 1, 1},    Tiling{Crew::Warps, 4, 2, 1},
                                    Tiling{Crew::Warps, 8, 1, 1},    Tiling{Crew::Warps, 8, 2, 1},
                                    Tiling{Crew::Warps, 4, 4, 1, 2}, Tiling{Crew::Warps, 2, 4, 1, 2}};

// Shares out up to `columns` among the parts and groups.
std::optional<Tiling> with_columns(Tiling tiling, const ProductStage& stage, int columns, const OperandForm& form) {
  const int unit = form.depth_major_b ? kColumnUnit : 64;  // lines along N come in boxes of 64
  const int64_t least_groups = stage.whole.contains(kGroup) ? stage.extent(kGroup) : 1;
  const int64_t width =
      std::min(round_up(stage.extent(kColumn), unit), columns / stage.parts() / least_groups / unit * unit);
  if (width == 0) return std::nullopt;
  tiling.parts = stage.parts();
  tiling.width = static_cast<int>(width);
  tiling.groups = static_cast<int>(std::min(stage.extent(kGroup), columns / stage.parts() / width));
  // Each row of sums depends on its own row of A alone, so rows past M may be multiplied from any bytes at all.
  const auto few_rows = std::bit_ceil(static_cast<std::uint64_t>(std::max<int64_t>(stage.extent(kRow), kPatchRows)));
  const bool may_skip_rows = tiling.crew == Crew::Solo && form.depth_major_a;
  tiling.loaded_rows =
      may_skip_rows ? static_cast<int>(std::min<std::uint64_t>(few_rows, tiling.rows())) : tiling.rows();
  // fp8 sums are promoted after each stage.
  const bool may_deepen = tiling.hopper() && !ir::is_float8(stage.operand_dtype);
  while (may_deepen && tiling.stage_bytes() < kUsefulStageBytes && tiling.depth_blocks < kMostDepthBlocks)
    tiling.depth_blocks *= 2;
  return tiling;
}

bool is_feasible(const ProductStage& stage, const Tiling& tiling, const Gpu& gpu) {
  const int registers = tiling.crew == Crew::Solo ? kMostSoloAccumulatorRegisters : kMostAccumulatorRegisters;
  if (accumulator_registers(tiling, stage.operand_dtype) > registers) return false;
  if (tiling.cluster > 1 && stage.extent(kRow) <= tiling.rows()) return false;
  if (tiling.across > 1 && stage.extent(kColumn) <= tiling.width) return false;
  if (!exchanges(stage, tiling)) return true;
  const bool needed = held_span(stage, kColumnUnit) > widest_tile(stage.operand_dtype, tiling.hopper());
  return needed && tile_counts(stage, tiling).columns * tiling.cluster <= gpu.multiprocessors;
}

}  // namespace

std::string Tiling::name() const {
  return text_of(rows(), "x", across > 1 ? text_of(across, "x") : "", columns(),
                 std::string_view("cpsw")[static_cast<int>(crew)], cluster, "/", strip);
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

std::vector<Tiling> candidate_tilings(const ProductStage& stage, const OperandForm& form, const Gpu& gpu) {
  std::vector<Tiling> candidates;
  for (const int columns : {256, 224, 192, 160, 128, 112, 96, 80, 64, 48, 32, 16}) {
    for (const Tiling& crew : form.hopper ? std::span<const Tiling>(kHopperCrews) : kOtherCrews) {
      std::optional<Tiling> tiling = with_columns(crew, stage, columns, form);
      if (!tiling || !is_feasible(stage, *tiling, gpu)) continue;
      // Narrower strips serve an epilogue whose patches would crowd out the ring, or the registers.
      for (const int strip : {64, 32, 16}) {
        tiling->strip = strip;
        if (tiling->width % strip == 0 && !contains(candidates, *tiling)) candidates.push_back(*tiling);
      }
    }
  }
  return candidates;
}

SlotCounts tile_counts(const ProductStage& stage, const Tiling& tiling) {
  return {ceil_div(stage.extent(kRow), int64_t{tiling.rows()} * tiling.cluster),
          ceil_div(stage.extent(kGroup), tiling.groups),
          ceil_div(stage.extent(kColumn), int64_t{tiling.width} * tiling.across)};
}

int64_t launched_clusters(const ProductStage& stage, const Tiling& tiling, const Gpu& gpu) {
  const SlotCounts counts = tile_counts(stage, tiling);
  const int64_t tiles = counts.total() * stage.batch_count();
  // Tiles that wait for each other should run in the same turn.
  const int64_t together = exchanges(stage, tiling) ? counts.columns : 1;
  return tiling.hopper() ? std::min(tiles, gpu.multiprocessors / tiling.cluster / together * together) : tiles;
}

int64_t step_count(const ProductStage& stage, const Tiling& tiling) {
  return ceil_div(stage.depth * ir::bytes_of(stage.operand_dtype), int64_t{kLineBytes} * tiling.depth_blocks);
}

}  // namespace postlude::backends::cuda
