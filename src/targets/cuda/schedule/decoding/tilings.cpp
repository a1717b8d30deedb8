#include <array>

#include "targets/cuda/schedule/decoding/decoder.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr std::array kRows = {8, 16, 32, 48, 64, 96, 128, 192, 256};
constexpr int kMostSoloRows = 64;
constexpr int kMostSyncRows = 128;
// Registers that a thread needs beside its sums: in the mainloop, for each MMA tile and in all, and in the epilogue.
constexpr int kRegistersPerTile = 24;
constexpr int kMainloopRegisters = 40;
constexpr int kEpilogueRegisters = 32;

struct Arrangement {
  WarpSchedule warp_schedule;
  int warps;
  int resident_blocks;
  bool is_for_look_ups = false;  // whose tables leave no room for four blocks
};

// Decoding is limited by how many instructions the warps can issue, so small blocks share a multiprocessor. Models'
// widths are often multiples of seven.
constexpr std::array kWgmmaArrangements = {
    Arrangement{WarpSchedule::Solo, 4, 2},        Arrangement{WarpSchedule::Solo, 4, 4},
    Arrangement{WarpSchedule::Solo, 7, 2},        Arrangement{WarpSchedule::Solo, 4, 3, true},
    Arrangement{WarpSchedule::Solo, 6, 2, true},  Arrangement{WarpSchedule::Cooperative, 8, 1},
    Arrangement{WarpSchedule::Cooperative, 12, 1}};
constexpr std::array kMmaSyncArrangements = {Arrangement{WarpSchedule::Multistage, 2, 1},
                                             Arrangement{WarpSchedule::Multistage, 4, 1},
                                             Arrangement{WarpSchedule::Multistage, 8, 1}};

// Each warp decodes an equal share of every part, from within one group. Returns whether the columns allow that.
bool share_out_columns(Tiling& tiling, const ProductStage& stage, int mma_tiles) {
  tiling.parts = stage.parts();
  if (2 * mma_tiles % tiling.parts != 0) return false;
  const int span = 16 * mma_tiles * tiling.warps / tiling.parts;
  const int unit = std::max(kColumnUnit, span / tiling.warps);
  tiling.width = span;
  for (int width = unit; width < span && stage.extent(kGroup) > 1; width += unit) {
    if (span % width != 0 || width < stage.extent(kColumn)) continue;
    tiling.width = width;
    break;
  }
  if (std::ranges::any_of(stage.b, groups_interleave)) {
    tiling.width = span / static_cast<int>(stage.extent(kGroup).value());
    if (tiling.width * stage.extent(kGroup) != span) return false;
  }
  tiling.groups = span / tiling.width;
  tiling.subtile_columns = tiling.width % 32 == 0 ? 32 : kColumnUnit;
  return tiling.width % (span / tiling.warps) == 0 && tiling.width % kColumnUnit == 0 &&
         !reduces_across_blocks(stage, tiling) && tiling.groups >= stage.least_groups();
}

bool fits_registers(const Tiling& tiling, int mma_tiles) {
  const int most_rows = tiling.warp_schedule == WarpSchedule::Solo         ? kMostSoloRows
                        : tiling.warp_schedule == WarpSchedule::Multistage ? kMostSyncRows
                                                                           : kRows.back();
  const int in_mainloop = mma_tiles * (tiling.loaded_rows / 2 + kRegistersPerTile) + kMainloopRegisters;
  return tiling.loaded_rows <= most_rows && tiling.columns() <= 256 &&
         std::max(in_mainloop, tiling.columns() / 2 + kEpilogueRegisters) <= consumer_registers(tiling);
}

}  // namespace

std::vector<Tiling> decoding_tilings(const Lowering& lowering, const ProductStage& stage,
                                     const Architecture& architecture, const Switches& switches) {
  std::vector<Tiling> found;
  const auto add_rows = [&](Tiling tiling, int mma_tiles) {
    const std::optional<Decoder> decoder = plan_decoder(lowering, stage, tiling, switches);
    // Lines that run along the columns should be whole lines of the cache.
    if (!decoder || (tiling.warps == 7 && !decoder->boxes[0].k_major)) return;
    tiling.packed_bytes = decoder->packed_bytes;
    for (const int rows : kRows) {
      tiling.loaded_rows = rows;
      // wgmma needs whole warpgroups, and three of them gain only where it is what takes the time.
      if (tiling.multiplies_sync() ? tiling.warps > 8 : tiling.warps % 4 != 0) continue;
      if (fits_registers(tiling, mma_tiles)) found.push_back(tiling);
    }
  };
  using Arrangements = std::span<const Arrangement>;
  for (const Arrangement& arrangement :
       architecture.mma == Mma::Wgmma ? Arrangements(kWgmmaArrangements) : Arrangements(kMmaSyncArrangements)) {
    if (arrangement.is_for_look_ups && stage.b[0].decoding->encoding != Encoding::Table) continue;
    Tiling tiling{arrangement.warp_schedule, arrangement.warps, 1};
    tiling.architecture = &architecture;
    tiling.swapped = true;
    tiling.gathers = stage.a.gather != nullptr;
    tiling.resident_blocks = arrangement.resident_blocks;
    for (int mma_tiles = 1; mma_tiles <= (stage.parts() == 3 ? 3 : 2); ++mma_tiles) {
      if (!share_out_columns(tiling, stage, mma_tiles)) continue;
      for (tiling.k_blocks = 1; tiling.k_blocks <= 4; tiling.k_blocks *= 2) add_rows(tiling, mma_tiles);
    }
  }
  return found;
}

}  // namespace postlude::codegen::cuda
