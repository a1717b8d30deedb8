#include "backends/cpu/blocking.hpp"

#include "lowering/unify_digits.hpp"

namespace postlude::backends::cpu {
namespace {

using namespace lowering;

constexpr int64_t kMostDotRows = 4;
constexpr int64_t kPanelBytes = 4 << 20;

// The size, in whole units, of the fewest equal pieces of `extent` that stay within `limit`.
int64_t even_piece(int64_t extent, int64_t limit, int64_t unit) {
  const int64_t pieces = ceil_div(extent, std::max(unit, limit / unit * unit));
  return round_up(ceil_div(extent, pieces), unit);
}

void choose_columns(Blocking& blocking, const ProductStage& stage, int64_t wanted) {
  const int64_t tile_columns = int64_t{blocking.lanes} * blocking.tile_vectors;
  const int64_t padded = round_up(stage.extent(kColumn), blocking.lanes);
  const int64_t least_groups = stage.whole.contains(kGroup) ? stage.extent(kGroup) : 1;
  const int64_t share = wanted / stage.parts() / least_groups;
  const bool whole_columns = stage.whole.contains(kColumn) || padded <= share;
  // The parts together should fill whole register tiles.
  const int64_t unit = blocking.tile_vectors % stage.parts() == 0 ? tile_columns / stage.parts() : tile_columns;
  blocking.width = whole_columns ? padded : even_piece(padded, share, unit);
  blocking.groups = least_groups > 1 ? least_groups : even_piece(stage.extent(kGroup), share / blocking.width, 1);
  blocking.pitch = round_up(stage.parts() * blocking.groups * blocking.width, tile_columns);
}

}  // namespace

Blocking choose_blocking(const ProductStage& stage, const Processor& processor, bool may_use_dots) {
  const DType real = stage.operand_dtype == DType::Float64 ? DType::Float64 : DType::Float32;
  const int64_t m = stage.extent(kRow);
  Blocking blocking{real, processor.vector_bytes / ir::bytes_of(real), 6, processor.vector_registers / 8,
                    may_use_dots && m <= kMostDotRows};
  const int64_t tile_columns = int64_t{blocking.lanes} * blocking.tile_vectors;
  const int64_t block_elements = processor.l2_bytes / 2 / ir::bytes_of(real);
  // int8 products are summed as floats, which is exact for 1,024 of them.
  const int64_t deepest = stage.operand_dtype == DType::Int8 ? 1024 : 2048;
  blocking.block_depth = even_piece(stage.depth, std::min(deepest, block_elements / (2 * tile_columns)), 1);
  choose_columns(blocking, stage, std::min(kUsualColumns, block_elements / blocking.block_depth));
  if (blocking.pitch * blocking.block_depth > block_elements * 5 / 4) {
    blocking.block_depth =
        even_piece(stage.depth, std::clamp<int64_t>(block_elements / blocking.pitch, 256, deepest), 1);
  }
  const bool fits = blocking.pitch * blocking.block_depth <= block_elements * 5 / 4;
  blocking.block_columns =
      fits ? blocking.pitch : even_piece(blocking.pitch, block_elements / blocking.block_depth, tile_columns);
  blocking.whole_panel = blocking.dots || reduced_axes(stage.program).contains(kRow);

  // Tasks of one column share their packed block if it is the only one. Otherwise each packs anew, and needs many
  // rows to pay for that.
  blocking.rows = even_piece(m, int64_t{8} * blocking.tile_rows, blocking.tile_rows);
  if (!fits || blocking.block_depth < stage.depth) {
    const int64_t others = stage.batch_count() * ceil_div(stage.extent(kGroup), blocking.groups) *
                           ceil_div(stage.extent(kColumn), blocking.width);
    int64_t panels =
        ceil_div(m, std::clamp<int64_t>(kPanelBytes / ir::bytes_of(real) / blocking.pitch, blocking.tile_rows, 1024));
    while (panels * others < int64_t{4} * processor.threads && panels * others % processor.threads != 0) ++panels;
    blocking.rows = round_up(ceil_div(m, panels), blocking.tile_rows);
  }
  return blocking;
}

}  // namespace postlude::backends::cpu
