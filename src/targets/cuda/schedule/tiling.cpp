#include "targets/cuda/schedule/tiling.hpp"

#include <array>
#include <utility>

#include "support/text.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kUsefulStageBytes = 16 << 10;
constexpr int kMostKBlocks = 4;

constexpr std::array kWgmmaSchedules = {
    Tiling{WarpSchedule::Cooperative, 8, 1},  Tiling{WarpSchedule::Cooperative, 8, 2},
    Tiling{WarpSchedule::Cooperative, 12, 1}, Tiling{WarpSchedule::PingPong, 4, 1},
    Tiling{WarpSchedule::PingPong, 4, 2},     Tiling{WarpSchedule::Solo, 4, 1},
};
constexpr std::array kSwappedSchedules = {Tiling{WarpSchedule::Solo, 4, 1},
                                          Tiling{WarpSchedule::Cooperative, 8, 1},
                                          Tiling{WarpSchedule::Cooperative, 8, 1, 1, Cluster::TwoByOne},
                                          Tiling{WarpSchedule::Cooperative, 8, 1, 1, Cluster::OneByTwo},
                                          Tiling{WarpSchedule::Cooperative, 12, 1},
                                          Tiling{WarpSchedule::Cooperative, 12, 1, 1, Cluster::TwoByOne},
                                          Tiling{WarpSchedule::Cooperative, 12, 1, 1, Cluster::OneByTwo}};
constexpr std::array kMmaSyncSchedules = {
    Tiling{WarpSchedule::Multistage, 4, 1},    Tiling{WarpSchedule::Multistage, 4, 2},
    Tiling{WarpSchedule::Multistage, 8, 1},    Tiling{WarpSchedule::Multistage, 8, 2},
    Tiling{WarpSchedule::Multistage, 4, 4, 2}, Tiling{WarpSchedule::Multistage, 2, 4, 2}};

// Each of an architecture's warp schedules, in each kind of cluster. The columns are still to be chosen.
std::vector<Tiling> warp_arrangements(const OperandForm& form) {
  std::vector<Tiling> found;
  const auto add = [&](Tiling tiling, int loaded_rows) {
    tiling.architecture = form.architecture;
    tiling.loaded_rows = loaded_rows;
    tiling.resident_blocks = tiling.warp_schedule == WarpSchedule::Solo ? 2 : 1;
    found.push_back(tiling);
  };
  if (form.architecture->mma == Mma::MmaSync) {
    for (const Tiling& tiling : kMmaSyncSchedules) add(tiling, tiling.rows());
    return found;
  }
  for (Tiling tiling : kWgmmaSchedules) {
    for (const Cluster cluster : {Cluster::Single, Cluster::TwoByOne, Cluster::OneByTwo}) {
      tiling.cluster = cluster;
      if (tiling.warp_schedule != WarpSchedule::Solo || !tiling.multicasts()) add(tiling, tiling.rows());
    }
  }
  if (!form.k_major_a) return found;
  // Rows past M need not be loaded: each row of sums depends only on its own row of A, so whatever wgmma reads there
  // reaches no result.
  for (const int rows : {16, 32}) add({WarpSchedule::Solo, 4, 1}, rows);
  for (Tiling tiling : kSwappedSchedules) {
    tiling.swapped = true;
    for (int rows = kSubtileRows; rows < 256; rows += kSubtileRows) {
      const bool solo = tiling.warp_schedule == WarpSchedule::Solo;
      if (rows % 64 != 0 && (solo ? rows < 128 : rows > 32)) add(tiling, rows);
    }
  }
  return found;
}

// Shares out up to `columns` among the parts and groups.
std::optional<Tiling> with_columns(Tiling tiling, const ProductStage& stage, int columns, const OperandForm& form) {
  // An N-major B is loaded in whole boxes. wgmma may leave half of the tile's last box unread, but no gap before that.
  const bool is_one_range = tiling.architecture->has_tma && stage.parts() * stage.extent(kGroup) == 1;
  const int unit =
      form.k_major_b ? kColumnUnit : kTransposedBoxLines / (is_one_range || form.interleaves_parts ? 2 : 1);
  const int64_t least_groups = stage.least_groups().value();
  const int64_t width =
      std::min(round_up(stage.extent(kColumn).value(), unit), columns / stage.parts() / least_groups / unit * unit);
  if (width == 0) return std::nullopt;
  tiling.gathers = stage.a.gather || stage.b[0].gather;
  tiling.accumulators = stage.accumulators();
  tiling.parts = stage.parts();
  tiling.width = static_cast<int>(width);
  tiling.groups = static_cast<int>(std::min(stage.extent(kGroup).value(), columns / stage.parts() / width));
  tiling.loaded_columns = static_cast<int>(round_up(tiling.columns(), form.k_major_b ? 1 : kTransposedBoxLines));
  // fp8 sums are promoted once a stage, so a longer stage would lose accuracy.
  const bool may_lengthen = form.architecture->has_tma && !ir::is_float8(stage.operand_dtype);
  while (may_lengthen && tiling.stage_bytes() < kUsefulStageBytes && tiling.k_blocks < kMostKBlocks)
    tiling.k_blocks *= 2;
  return tiling;
}

bool is_feasible(const ProductStage& stage, const Tiling& tiling, const Gpu& gpu) {
  const bool roomy = tiling.warp_schedule != WarpSchedule::Solo && tiling.warps <= 8;
  if (accumulator_registers(tiling, stage.operand_dtype) > (roomy ? 192 : 128)) return false;
  // ptxas fits each wgmma into the registers that a thread starts with, before the producer hands over its own.
  if (tiling.warps > 8 && std::max(tiling.columns(), tiling.swapped ? tiling.rows() : 0) > 192) return false;
  if (tiling.swapped && tiling.warp_schedule == WarpSchedule::Solo && tiling.columns() > 128) return false;
  if (tiling.tiles_along_n() > 1 && stage.extent(kColumn) <= tiling.width) return false;
  if (stage.ends && tiling.tiles_along_m() > 1 && tiling.swapped) return false;
  // Only TMA multicasts, and one warp is too few to gather new rows for each K block.
  if ((stage.a.gather && tiling.cluster == Cluster::OneByTwo) ||
      (stage.b[0].gather && tiling.cluster == Cluster::TwoByOne))
    return false;
  if (tiling.gather_warps() == 1 && (stage.b[0].gather || stage.a.gather->is_along_k)) return false;
  // A swapped kernel is not persistent, so its blocks cannot wait for each other.
  if (tiling.swapped) return tiling.columns() % (16 * tiling.warps) == 0 && !reduces_across_blocks(stage, tiling);
  if (!reduces_across_blocks(stage, tiling)) return true;
  const bool needed = held_span(stage, kColumnUnit) > widest_tile(stage.operand_dtype);
  return needed && tiling.tiles_along_n() == 1 &&
         tile_counts(stage, tiling).columns * tiling.tiles_along_m() <= gpu.multiprocessors;
}

}  // namespace

std::string Tiling::name(int k_splits) const {
  constexpr std::array kClusters = {"", "-2x1", "-1x2"};
  return text_of(loaded_rows, "x", block_tiles > 1 ? text_of(block_tiles, "x") : "", columns(),
                 std::string_view("cpsw")[static_cast<int>(warp_schedule)], kClusters.at(static_cast<int>(cluster)),
                 decodes() ? text_of("-w", warps, "k", depth(), "b", resident_blocks)
                 : swapped ? "-swapped"
                           : "",
                 splits_in_memory ? text_of("-spread", k_splits)
                 : k_splits > 1   ? text_of("-split", k_splits)
                                  : "",
                 "/", subtile_columns);
}

int accumulator_registers(const Tiling& tiling, DType operand_dtype) {
  const int sums = tiling.rows() * tiling.columns() / (32 * tiling.warps);
  const bool is_wide = operand_dtype == DType::Float64 || tiling.architecture->widens_float32;
  // An fp8 product keeps a second set of sums, to promote from.
  const int more = is_wide || ir::is_float8(operand_dtype) ? sums / tiling.pieces(operand_dtype) : 0;
  // The accumulators that are finished wait as the epilogue takes them.
  const int waiting = (tiling.accumulators - 1) * sums * (operand_dtype == DType::Float64 ? 2 : 1);
  return std::max(sums + more, tiling.mma_tiles * tiling.columns() / 2) + waiting;
}

int consumer_registers(const Tiling& tiling) {
  if (tiling.warp_schedule == WarpSchedule::Multistage) return 255;
  // Each of a multiprocessor's four schedulers has 512 registers for a lane of each of its warps.
  if (tiling.warp_schedule == WarpSchedule::Solo && tiling.loaded_columns == 0)
    return 512 / ((tiling.resident_blocks * (tiling.warps + 1) + 3) / 4) / 8 * 8;
  if (tiling.warp_schedule == WarpSchedule::Solo) return 200;
  return (tiling.consumer_warps() > 8 ? 160 : 232) - (tiling.gathers ? 8 : 0);
}

int producer_registers(const Tiling& tiling) { return tiling.gathers ? 56 : tiling.consumer_warps() > 8 ? 32 : 40; }

std::vector<Tiling> candidate_tilings(const ProductStage& stage, const OperandForm& form, const Gpu& gpu) {
  std::vector<Tiling> candidates;
  for (const Tiling& arrangement : warp_arrangements(form)) {
    int last_columns = 0;
    for (int columns = 256; columns > 0; columns -= kColumnUnit) {
      std::optional<Tiling> tiling = with_columns(arrangement, stage, columns, form);
      if (!tiling || std::exchange(last_columns, tiling->columns()) == tiling->columns()) continue;
      if (!is_feasible(stage, *tiling, gpu)) continue;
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

}  // namespace postlude::codegen::cuda
