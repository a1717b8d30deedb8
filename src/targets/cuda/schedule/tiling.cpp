#include "targets/cuda/schedule/tiling.hpp"

#include <array>
#include <bit>
#include <utility>

#include "support/text.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kUsefulStageBytes = 16 << 10;
constexpr int kMostDepthBlocks = 4;

constexpr int kLeastSplitSteps = 4;

constexpr std::array kHopperCrews = {
    Tiling{Crew::Cooperative, 8, 1}, Tiling{Crew::Cooperative, 8, 2}, Tiling{Crew::Cooperative, 12, 1},
    Tiling{Crew::PingPong, 4, 1},    Tiling{Crew::PingPong, 4, 2},    Tiling{Crew::Solo, 4, 1},
};
constexpr std::array kOtherCrews = {Tiling{Crew::Warps, 4, 1},    Tiling{Crew::Warps, 4, 2},
                                    Tiling{Crew::Warps, 8, 1},    Tiling{Crew::Warps, 8, 2},
                                    Tiling{Crew::Warps, 4, 4, 2}, Tiling{Crew::Warps, 2, 4, 2}};

// Each of Hopper's crews, in each kind of cluster.
std::vector<Tiling> hopper_crews() {
  std::vector<Tiling> crews;
  for (Tiling crew : kHopperCrews) {
    for (const Pairing pairing : {Pairing::None, Pairing::Stacked, Pairing::Abreast, Pairing::Split}) {
      crew.pairing = pairing;
      if (!crew.gathers() || crew.crew != Crew::PingPong) crews.push_back(crew);
      if (crew.crew == Crew::Solo && crew.stacked() * crew.abreast() == 1) crews.emplace_back(crew).swapped = true;
    }
  }
  return crews;
}

// Each row of sums depends on its own row of A alone, so rows past M may be multiplied from any bytes at all. The
// answer is one of a few classes, as each is a kernel of its own.
int rows_to_load(const Tiling& tiling, int64_t rows, const OperandForm& form) {
  if (!form.depth_major_a || tiling.crew != Crew::Solo) return tiling.rows();
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(rows, kPatchRows, tiling.rows()))));
}

// Shares out up to `columns` among the parts and groups.
std::optional<Tiling> with_columns(Tiling tiling, const ProductStage& stage, int columns, const OperandForm& form) {
  const int unit = form.depth_major_b ? kColumnUnit : 64;  // lines along N come in boxes of 64
  const int64_t least_groups = stage.least_groups();
  const int64_t width =
      std::min(round_up(stage.extent(kColumn), unit), columns / stage.parts() / least_groups / unit * unit);
  if (width == 0) return std::nullopt;
  tiling.parts = stage.parts();
  tiling.width = static_cast<int>(width);
  tiling.groups = static_cast<int>(std::min(stage.extent(kGroup), columns / stage.parts() / width));
  tiling.loaded_rows = rows_to_load(tiling, stage.extent(kRow), form);
  // fp8 sums are promoted after each stage.
  const bool may_deepen = tiling.hopper() && !ir::is_float8(stage.operand_dtype);
  while (may_deepen && tiling.stage_bytes() < kUsefulStageBytes && tiling.depth_blocks < kMostDepthBlocks)
    tiling.depth_blocks *= 2;
  return tiling;
}

// Gathering pays only where there are too few tiles to keep the multiprocessors busy for long.
bool may_gather(const ProductStage& stage, const Tiling& tiling, const OperandForm& form, const Gpu& gpu) {
  if (exchanges(stage, tiling) || (tiling.splits() > 1 && step_count(stage, tiling) < kLeastSplitSteps)) return false;
  const bool swappable =
      form.depth_major_a && stage.extent(kRow) <= tiling.rows() && tiling.columns() % tiling.rows() == 0;
  const int64_t blocks = launched_clusters(stage, tiling, gpu) * tiling.cluster();
  return (swappable || !tiling.swapped) && blocks <= int64_t{2} * gpu.multiprocessors;
}

bool is_feasible(const ProductStage& stage, const Tiling& tiling, const OperandForm& form, const Gpu& gpu) {
  const bool roomy = tiling.crew != Crew::Solo && tiling.warps <= 8;
  if (accumulator_registers(tiling, stage.operand_dtype) > (roomy ? 192 : 128)) return false;
  // ptxas fits each wgmma into the registers that a thread starts with, before the producer hands over its own.
  if (tiling.warps > 8 && tiling.columns() > 192) return false;
  if (tiling.stacked() > 1 && stage.extent(kRow) <= tiling.rows()) return false;
  if (tiling.abreast() > 1 && stage.extent(kColumn) <= tiling.width) return false;
  if (stage.ends && (tiling.stacked() > 1 || tiling.gathers())) return false;
  if (tiling.gathers()) return may_gather(stage, tiling, form, gpu);
  if (!exchanges(stage, tiling)) return true;
  const bool needed = held_span(stage, kColumnUnit) > widest_tile(stage.operand_dtype, tiling.hopper());
  return needed && tiling.abreast() == 1 &&
         tile_counts(stage, tiling).columns * tiling.cluster() <= gpu.multiprocessors;
}

}  // namespace

std::string Tiling::name() const {
  constexpr std::array kPairings = {"", "-stacked", "-abreast", "-split"};
  return text_of(rows(), "x", across > 1 ? text_of(across, "x") : "", columns(),
                 std::string_view("cpsw")[static_cast<int>(crew)], kPairings.at(static_cast<int>(pairing)),
                 swapped ? "-swapped" : "", "/", strip);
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

int register_budget(const Tiling& tiling) {
  if (!tiling.hopper()) return 255;
  return tiling.crew == Crew::Solo ? 200 : tiling.consumer_warps() > 8 ? 160 : 232;
}

std::vector<Tiling> candidate_tilings(const ProductStage& stage, const OperandForm& form, const Gpu& gpu) {
  std::vector<Tiling> candidates;
  for (const Tiling& crew : form.hopper ? hopper_crews() : std::vector(kOtherCrews.begin(), kOtherCrews.end())) {
    int last_columns = 0;
    for (int columns = 256; columns > 0; columns -= kColumnUnit) {
      std::optional<Tiling> tiling = with_columns(crew, stage, columns, form);
      if (!tiling || std::exchange(last_columns, tiling->columns()) == tiling->columns()) continue;
      if (!is_feasible(stage, *tiling, form, gpu)) continue;
      // Narrower strips serve an epilogue whose patches would crowd out the ring, or the registers.
      for (const int strip : {64, 32, 16}) {
        tiling->strip = strip;
        if (tiling->width % strip == 0) candidates.push_back(*tiling);
      }
    }
  }
  return candidates;
}

SlotCounts tile_counts(const ProductStage& stage, const Tiling& tiling) {
  return count_tiles(stage, int64_t{tiling.rows()} * tiling.stacked(), tiling.groups,
                     int64_t{tiling.width} * tiling.abreast());
}

int64_t launched_clusters(const ProductStage& stage, const Tiling& tiling, const Gpu& gpu) {
  const SlotCounts counts = tile_counts(stage, tiling);
  const int64_t tiles = counts.total() * stage.batch_count();
  // Tiles that wait for each other should run in the same turn.
  const int64_t together = exchanges(stage, tiling) ? counts.columns : 1;
  if (!tiling.hopper() || tiling.gathers()) return tiles;
  return std::min(tiles, gpu.multiprocessors / tiling.cluster() / together * together);
}

int64_t step_count(const ProductStage& stage, const Tiling& tiling) {
  return ceil_div(stage.k_extent * ir::bytes_of(stage.operand_dtype),
                  int64_t{kLineBytes} * tiling.depth_blocks * tiling.splits());
}

}  // namespace postlude::codegen::cuda
