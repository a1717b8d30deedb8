#include "targets/cpu/schedule/blocking.hpp"

#include <array>
#include <set>

#include "lowering/unify_digits.hpp"
#include "support/text.hpp"
#include "targets/cpu/schedule/cost_model.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;

constexpr int64_t kMostKeptBytes = 4 << 20;  // of packed B, and of sums, for each thread
constexpr int64_t kMostRows = 1024;
constexpr int64_t kMostReducedRows = 256;  // a tile adds its rows up one by one, which loses accuracy
constexpr int64_t kFewestSteps = 128;
constexpr int64_t kLongestUnslicedK = 4096;
constexpr int64_t kShortestSlice = 1024;

// The size, in whole units, of the fewest equal pieces of `extent` that stay within `limit`.
int64_t even_piece(int64_t extent, int64_t limit, int64_t unit) {
  const int64_t pieces = ceil_div(extent, std::max(unit, limit / unit * unit));
  return round_up(ceil_div(extent, pieces), unit);
}

// The candidate tile widths, as pairs of a number of groups and the columns in each.
std::set<std::pair<int64_t, int64_t>> column_choices(const ProductStage& stage, const Method& method) {
  const int64_t padded = round_up(stage.extent(kColumn), method.lanes);
  const int64_t least_groups = stage.least_groups();
  const int64_t step = std::max(method.tile_columns, method.lanes);
  // The parts together should fill whole register tiles.
  const int64_t unit = step / method.lanes % stage.parts() == 0 ? step / stage.parts() : step;
  const int64_t widest = method.loop == Method::Loop::Rows ? 4 * kUsualColumns : kUsualColumns;
  std::set<std::pair<int64_t, int64_t>> choices;
  for (int64_t wanted = step; wanted <= widest; wanted += step) {
    const int64_t share = wanted / stage.parts() / least_groups;
    const bool whole_columns = stage.whole.contains(kColumn) || padded <= share;
    const int64_t width = whole_columns ? padded : std::min(padded, even_piece(padded, share, unit));
    choices.emplace(least_groups > 1 ? least_groups : even_piece(stage.extent(kGroup), share / width, 1), width);
  }
  return choices;
}

// The candidate ways to cut K, as pairs of a slice's K and a block's K. Splitting K compiles another kernel, so it is
// offered only where K is long.
std::set<std::pair<int64_t, int64_t>> k_choices(const ProductStage& stage, const Method& method, int threads) {
  const int64_t k_per_word = method.k_per_word(stage.operand_dtype);
  const int64_t unit = method.lanes * k_per_word;
  const int64_t sums = stage.batch_count() * stage.extent(kRow) * stage.parts() * stage.extent(kGroup) *
                       round_up(stage.extent(kColumn), method.lanes);
  const int64_t most_slices =
      stage.k_extent > kLongestUnslicedK
          ? std::min({int64_t{threads}, stage.k_extent / kShortestSlice, kMostKeptBytes / method.word_bytes() / sums})
          : 1;
  std::set<int64_t> slice_ks = {stage.k_extent};
  for (int64_t slices = most_slices; slices > 1; slices /= 2)
    slice_ks.insert(round_up(ceil_div(stage.k_extent, slices), unit));
  // Without VNNI, int8 products are summed as floats, and such a sum is exact for up to 1,024 terms.
  const int64_t longest = stage.operand_dtype == DType::Int8 ? 1024 * k_per_word : 2048;
  std::set<std::pair<int64_t, int64_t>> choices;
  for (const int64_t slice_k : slice_ks) {
    for (int64_t limit = longest; limit >= kFewestSteps * k_per_word; limit /= 2)
      choices.emplace(
          slice_k, method.loop == Method::Loop::Packed ? std::min(slice_k, even_piece(slice_k, limit, unit)) : slice_k);
  }
  return choices;
}

// Whether the epilogue has an exponential or a trigonometric function, which turns the product's absolute error into a
// relative one. That is ignored for operands narrower than float32, whose product eager execution rounds anyway.
bool magnifies_errors(const Lowering& lowering) {
  using enum ir::Op;
  const auto magnifies = [&](ir::NodeId id) {
    const ir::Node& node = lowering.graph[id];
    return lowering.from_accumulator[id] && node.kind == ir::NodeKind::Pointwise &&
           contains(std::array{Exp, Exp2, Expm1, Sinh, Cosh, Sin, Cos, Tan}, node.op);
  };
  return ir::bytes_of(lowering.product.operand_dtype) >= 4 &&
         (lowering.subtracts_peak ||
          std::ranges::any_of(lowering.graph.canonical_order(lowering.graph.results()), magnifies));
}

// The cut of K for an epilogue that magnifies errors. Each block of K is summed separately, so short blocks keep the
// rounding error small. The cut depends on K alone, so a backward pass that recomputes the product in chunks gets the
// same sums as the forward pass.
std::pair<int64_t, int64_t> steady_k_choice(const ProductStage& stage, const Method& method) {
  const int64_t block = even_piece(stage.k_extent, kFewestSteps, method.lanes);
  return {stage.k_extent, method.loop == Method::Loop::Packed ? std::min(stage.k_extent, block) : stage.k_extent};
}

std::set<int64_t> row_choices(const ProductStage& stage, const Blocking& blocking, bool reduces_rows) {
  const Method& method = blocking.method;
  int64_t most = std::min(kMostRows, kMostKeptBytes / method.word_bytes() / blocking.columns);
  if (reduces_rows) most = std::min(most, kMostReducedRows);
  // A reduction over rows always gets at least two tiles. With only one, the finishing kernel would have other source,
  // and a change of M could then cause a compile.
  if (reduces_rows && method.loop == Method::Loop::Packed) most = std::min(most, stage.extent(kRow) - 1);
  const int64_t unit = most < method.packed_rows() ? method.tile_rows : method.packed_rows();
  std::set<int64_t> choices = {even_piece(stage.extent(kRow), most, unit)};
  for (int64_t limit = unit; limit < most; limit = round_up(limit * 4 / 3, unit))
    choices.insert(even_piece(stage.extent(kRow), limit, unit));
  return choices;
}

// A block must still fit L2, with what streams past it, when another thread on the core takes half of that. One that
// does not fit is read from L3 for every strip, which can take 1.6 times as long. An L2 of 512 KiB or less is filled to
// half, since a narrower block loses more than that risks.
int64_t most_block_bytes(const Processor& processor) {
  return std::max(processor.l2_bytes * 3 / 8, std::min<int64_t>(processor.l2_bytes / 2, 256 << 10));
}

void size_blocks(Blocking& blocking, const ProductStage& stage, const Processor& processor) {
  const Method& method = blocking.method;
  blocking.block_columns = blocking.columns;
  if (method.loop != Method::Loop::Packed) return;
  const auto column_bytes = [&](int64_t k_extent) {
    return round_up(ceil_div(k_extent, method.k_per_word(stage.operand_dtype)), method.lanes) * method.word_bytes();
  };
  blocking.block_columns =
      even_piece(blocking.columns, most_block_bytes(processor) / column_bytes(blocking.block_k), method.tile_columns);
  const int64_t all_bytes = round_up(blocking.columns, method.tile_columns) * column_bytes(blocking.slice_k);
  const int64_t block_bytes = blocking.block_columns * column_bytes(blocking.block_k);
  blocking.keeps_b = all_bytes <= block_bytes || (all_bytes <= kMostKeptBytes && blocking.rows < stage.extent(kRow));
  blocking.packed_bytes = blocking.keeps_b ? all_bytes : block_bytes;
}

}  // namespace

SlotCounts Blocking::tiles(const ProductStage& stage) const { return count_tiles(stage, rows, groups, width); }

std::string Blocking::name() const { return text_of(rows, "x", columns, "x", block_k, "/", slices); }

std::vector<Blocking> rank_blockings(const Lowering& lowering, const ProductStage& stage, const Method& method,
                                     bool whole_panel, const Processor& processor) {
  const bool reduces_rows = reduced_axes(stage.program).contains(kRow);
  const CostModel model(lowering, stage, processor);
  std::vector<std::pair<double, Blocking>> ranked;
  const auto k_splits = magnifies_errors(lowering) ? std::set{steady_k_choice(stage, method)}
                                                   : k_choices(stage, method, processor.threads);
  Blocking blocking{method};
  for (const auto& [groups, width] : column_choices(stage, method)) {
    blocking.groups = groups;
    blocking.width = width;
    blocking.columns = stage.parts() * groups * width;
    for (const int64_t rows : row_choices(stage, blocking, reduces_rows)) {
      blocking.rows = rows;
      for (const auto& [slice_k, block_k] : k_splits) {
        blocking.slice_k = slice_k;
        blocking.slices = ceil_div(stage.k_extent, slice_k);
        blocking.block_k = block_k;
        blocking.whole_panel = whole_panel || method.loop != Method::Loop::Packed || blocking.slices > 1;
        size_blocks(blocking, stage, processor);
        blocking.tiles_per_task = model.tiles_per_task(blocking);
        ranked.emplace_back(model.cycles(blocking), blocking);
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<double, Blocking>::first);
  std::vector<Blocking> blockings;
  blockings.reserve(ranked.size());
  for (const auto& entry : ranked) blockings.push_back(entry.second);
  return blockings;
}

}  // namespace postlude::codegen::cpu
