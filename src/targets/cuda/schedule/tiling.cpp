#include "targets/cuda/schedule/tiling.hpp"

#include <array>
#include <bit>
#include <utility>

#include "support/text.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kUsefulStageBytes = 16 << 10;
constexpr int kMostKBlocks = 4;
constexpr int kLeastSplitSteps = 4;

constexpr std::array kWgmmaSchedules = {
    Tiling{WarpSchedule::Cooperative, 8, 1},  Tiling{WarpSchedule::Cooperative, 8, 2},
    Tiling{WarpSchedule::Cooperative, 12, 1}, Tiling{WarpSchedule::PingPong, 4, 1},
    Tiling{WarpSchedule::PingPong, 4, 2},     Tiling{WarpSchedule::Solo, 4, 1},
};
constexpr std::array kMmaSyncSchedules = {
    Tiling{WarpSchedule::Multistage, 4, 1},    Tiling{WarpSchedule::Multistage, 4, 2},
    Tiling{WarpSchedule::Multistage, 8, 1},    Tiling{WarpSchedule::Multistage, 8, 2},
    Tiling{WarpSchedule::Multistage, 4, 4, 2}, Tiling{WarpSchedule::Multistage, 2, 4, 2}};

// Each of an architecture's warp schedules, in each kind of cluster. The columns are still to be chosen.
std::vector<Tiling> warp_arrangements(const Architecture& architecture) {
  if (architecture.mma == Mma::MmaSync) return {kMmaSyncSchedules.begin(), kMmaSyncSchedules.end()};
  std::vector<Tiling> found;
  for (Tiling tiling : kWgmmaSchedules) {
    for (const Cluster cluster : {Cluster::Single, Cluster::TwoByOne, Cluster::OneByTwo, Cluster::SplitK}) {
      tiling.cluster = cluster;
      if (!tiling.sums_through_shared() || tiling.warp_schedule != WarpSchedule::PingPong) found.push_back(tiling);
      if (tiling.warp_schedule == WarpSchedule::Solo && tiling.tiles_along_m() * tiling.tiles_along_n() == 1)
        found.emplace_back(tiling).swapped = true;
    }
  }
  return found;
}

// Rows past M need not be loaded: each row of sums depends only on its own row of A, so whatever wgmma reads there
// reaches no result. The count is rounded to a power of two, because each count is a separate kernel to compile.
int rows_to_load(const Tiling& tiling, int64_t rows, const OperandForm& form) {
  if (!form.k_major_a || tiling.warp_schedule != WarpSchedule::Solo) return tiling.rows();
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(rows, kSubtileRows, tiling.rows()))));
}

// Shares out up to `columns` among the parts and groups.
std::optional<Tiling> with_columns(Tiling tiling, const ProductStage& stage, int columns, const OperandForm& form) {
  const int unit = form.k_major_b ? kColumnUnit : 64;  // an N-major B is loaded in boxes of 64 columns
  const int64_t least_groups = stage.least_groups();
  const int64_t width =
      std::min(round_up(stage.extent(kColumn), unit), columns / stage.parts() / least_groups / unit * unit);
  if (width == 0) return std::nullopt;
  tiling.architecture = form.architecture;
  tiling.parts = stage.parts();
  tiling.width = static_cast<int>(width);
  tiling.groups = static_cast<int>(std::min(stage.extent(kGroup), columns / stage.parts() / width));
  tiling.loaded_rows = rows_to_load(tiling, stage.extent(kRow), form);
  // fp8 sums are promoted once a stage, so a longer stage would lose accuracy.
  const bool may_lengthen = form.architecture->has_tma && !ir::is_float8(stage.operand_dtype);
  while (may_lengthen && tiling.stage_bytes() < kUsefulStageBytes && tiling.k_blocks < kMostKBlocks)
    tiling.k_blocks *= 2;
  return tiling;
}

// Splitting K or swapping the operands gives up persistence, so it pays only where there are few tiles.
bool may_split_or_swap(const ProductStage& stage, const Tiling& tiling, const OperandForm& form, const Gpu& gpu) {
  if (reduces_across_blocks(stage, tiling) || (tiling.k_splits() > 1 && step_count(stage, tiling) < kLeastSplitSteps))
    return false;
  const bool swappable = form.k_major_a && stage.extent(kRow) <= tiling.rows() && tiling.columns() % tiling.rows() == 0;
  const int64_t blocks = launched_clusters(stage, tiling, gpu) * tiling.cluster_size();
  return (swappable || !tiling.swapped) && blocks <= int64_t{2} * gpu.multiprocessors;
}

bool is_feasible(const ProductStage& stage, const Tiling& tiling, const OperandForm& form, const Gpu& gpu) {
  const bool roomy = tiling.warp_schedule != WarpSchedule::Solo && tiling.warps <= 8;
  if (accumulator_registers(tiling, stage.operand_dtype) > (roomy ? 192 : 128)) return false;
  // ptxas fits each wgmma into the registers that a thread starts with, before the producer hands over its own.
  if (tiling.warps > 8 && tiling.columns() > 192) return false;
  if (tiling.tiles_along_m() > 1 && stage.extent(kRow) <= tiling.rows()) return false;
  if (tiling.tiles_along_n() > 1 && stage.extent(kColumn) <= tiling.width) return false;
  if (stage.ends && (tiling.tiles_along_m() > 1 || tiling.sums_through_shared())) return false;
  if (tiling.sums_through_shared()) return may_split_or_swap(stage, tiling, form, gpu);
  if (!reduces_across_blocks(stage, tiling)) return true;
  const bool needed = held_span(stage, kColumnUnit) > widest_tile(stage.operand_dtype, *tiling.architecture);
  return needed && tiling.tiles_along_n() == 1 &&
         tile_counts(stage, tiling).columns * tiling.cluster_size() <= gpu.multiprocessors;
}

}  // namespace

std::string Tiling::name() const {
  constexpr std::array kClusters = {"", "-2x1", "-1x2", "-split"};
  return text_of(rows(), "x", block_tiles > 1 ? text_of(block_tiles, "x") : "", columns(),
                 std::string_view("cpsw")[static_cast<int>(warp_schedule)], kClusters.at(static_cast<int>(cluster)),
                 swapped ? "-swapped" : "", "/", subtile_columns);
}

int widest_tile(DType operand_dtype, const Architecture& architecture) {
  if (operand_dtype == DType::Float64) return 128;
  return architecture.promotes_fp8 && ir::is_float8(operand_dtype) ? 192 : 256;
}

int accumulator_registers(const Tiling& tiling, DType operand_dtype) {
  // An fp8 product keeps a second set of sums, to promote from.
  const bool doubled = operand_dtype == DType::Float64 || ir::is_float8(operand_dtype);
  return tiling.mma_tiles * tiling.columns() / 2 * (doubled ? 2 : 1);
}

int consumer_registers(const Tiling& tiling) {
  if (tiling.warp_schedule == WarpSchedule::Multistage) return 255;
  return tiling.warp_schedule == WarpSchedule::Solo ? 200 : tiling.consumer_warps() > 8 ? 160 : 232;
}

int producer_registers(const Tiling& tiling) { return tiling.consumer_warps() > 8 ? 32 : 40; }

std::vector<Tiling> candidate_tilings(const ProductStage& stage, const OperandForm& form, const Gpu& gpu) {
  std::vector<Tiling> candidates;
  for (const Tiling& arrangement : warp_arrangements(*form.architecture)) {
    int last_columns = 0;
    for (int columns = 256; columns > 0; columns -= kColumnUnit) {
      std::optional<Tiling> tiling = with_columns(arrangement, stage, columns, form);
      if (!tiling || std::exchange(last_columns, tiling->columns()) == tiling->columns()) continue;
      if (!is_feasible(stage, *tiling, form, gpu)) continue;
      // Narrower subtiles leave more shared memory for the ring, and more registers.
      for (const int subtile_columns : {64, 32, 16}) {
        tiling->subtile_columns = subtile_columns;
        if (tiling->width % subtile_columns == 0) candidates.push_back(*tiling);
      }
    }
  }
  return candidates;
}

SlotCounts tile_counts(const ProductStage& stage, const Tiling& tiling) {
  return count_tiles(stage, int64_t{tiling.rows()} * tiling.tiles_along_m(), tiling.groups,
                     int64_t{tiling.width} * tiling.tiles_along_n());
}

int64_t launched_clusters(const ProductStage& stage, const Tiling& tiling, const Gpu& gpu) {
  const SlotCounts counts = tile_counts(stage, tiling);
  const int64_t tiles = counts.total() * stage.batch_count();
  // The tiles of a row that wait for each other must run in the same iteration.
  const int64_t together = reduces_across_blocks(stage, tiling) ? counts.columns : 1;
  if (!tiling.architecture->is_persistent || tiling.sums_through_shared()) return tiles;
  return std::min(tiles, gpu.multiprocessors / tiling.cluster_size() / together * together);
}

int64_t step_count(const ProductStage& stage, const Tiling& tiling) {
  return ceil_div(stage.k_extent * ir::bytes_of(stage.operand_dtype),
                  int64_t{kLineBytes} * tiling.k_blocks * tiling.k_splits());
}

}  // namespace postlude::codegen::cuda
