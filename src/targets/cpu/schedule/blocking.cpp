#include "targets/cpu/schedule/blocking.hpp"

#include <mutex>
#include <numeric>
#include <set>

#include "support/fork_safety.hpp"
#include "support/text.hpp"
#include "targets/cpu/schedule/cost_model.hpp"
#include "targets/cpu/schedule/groups.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;

constexpr int64_t kMostKeptBytes = 4 << 20;  // of packed B, and of sums, for each thread
constexpr int64_t kMostRows = 1024;
constexpr int64_t kMostReducedRows = 256;  // a tile adds its rows up one by one, which loses accuracy
constexpr int64_t kUnpackedGroupRows = 48;
constexpr int64_t kPackedGroupRows = 192;
constexpr int64_t kFewestSteps = 128;
constexpr int64_t kLongestUnslicedK = 4096;
constexpr int64_t kShortestSlice = 1024;
constexpr int kListedBlockings = 256;

using Pairs = std::set<std::pair<int64_t, int64_t>>;

// The size, in whole units, of the fewest equal pieces of `extent` that stay within `limit`.
int64_t even_piece(int64_t extent, int64_t limit, int64_t unit) {
  const int64_t pieces = ceil_div(extent, std::max(unit, limit / unit * unit));
  return round_up(ceil_div(extent, pieces), unit);
}

// The candidate tile widths, as pairs of a number of groups and the columns in each.
Pairs column_choices(const Problem& problem) {
  const Method& method = problem.method;
  const int64_t padded = round_up(problem.columns, method.lanes);
  const int64_t least_groups = problem.whole_groups ? problem.groups : 1;
  const int64_t step = std::max(method.tile_columns, method.lanes);
  // The parts together should fill whole register tiles.
  const int64_t unit = step / method.lanes % problem.parts == 0 ? step / problem.parts : step;
  const int64_t widest = method.loop == Method::Loop::Rows ? 4 * kUsualColumns : kUsualColumns;
  Pairs choices;
  for (int64_t wanted = step; wanted <= widest; wanted += step) {
    const int64_t share = wanted / problem.parts / least_groups;
    const bool whole_columns = problem.whole_columns || padded <= share;
    const int64_t width = whole_columns ? padded : std::min(padded, even_piece(padded, share, unit));
    choices.emplace(least_groups > 1 ? least_groups : even_piece(problem.groups, share / width, 1), width);
  }
  return choices;
}

// The candidate ways to cut K, as pairs of a slice's K and a block's K. Splitting K compiles another kernel, so it is
// offered only where K is long.
Pairs k_choices(const Problem& problem) {
  const Method& method = problem.method;
  const int64_t k_per_word = method.k_per_word(problem.operand_dtype);
  const int64_t unit = method.lanes * k_per_word;
  const int64_t sums =
      problem.batches * problem.rows * problem.parts * problem.groups * round_up(problem.columns, method.lanes);
  const int64_t most_slices = problem.k > kLongestUnslicedK
                                  ? std::min({int64_t{problem.processor.threads}, problem.k / kShortestSlice,
                                              kMostKeptBytes / method.word_bytes() / sums})
                                  : 1;
  std::set<int64_t> slice_ks = {problem.k};
  for (int64_t slices = most_slices; slices > 1; slices /= 2)
    slice_ks.insert(round_up(ceil_div(problem.k, slices), std::lcm(unit, method.k_unit)));
  // Without VNNI, int8 products are summed as floats, and such a sum is exact for up to 1,024 terms.
  const int64_t longest = problem.operand_dtype == DType::Int8 ? 1024 * k_per_word : 2048;
  Pairs choices;
  for (const int64_t slice_k : slice_ks) {
    for (int64_t limit = longest; limit >= kFewestSteps * k_per_word; limit /= 2)
      choices.emplace(
          slice_k, method.loop == Method::Loop::Packed ? std::min(slice_k, even_piece(slice_k, limit, unit)) : slice_k);
  }
  return choices;
}

// The cut of K for an epilogue that magnifies errors. Each block of K is summed separately, so short blocks keep the
// rounding error small. The cut depends on K alone, so a backward pass that recomputes the product in chunks gets the
// same sums as the forward pass.
std::pair<int64_t, int64_t> steady_k_choice(const Problem& problem) {
  const Method& method = problem.method;
  const int64_t block = steady_block_k(problem.k, method);
  return {problem.k, method.loop == Method::Loop::Packed ? std::min(problem.k, block) : problem.k};
}

std::set<int64_t> row_choices(const Problem& problem, const Candidate& blocking) {
  const Method& method = blocking.method;
  int64_t most = std::min(kMostRows, kMostKeptBytes / method.word_bytes() / blocking.columns);
  if (problem.reduces_rows) most = std::min(most, kMostReducedRows);
  if (method.decodes_in_registers()) most = std::min(most, kMostRowsInRegisters);
  if (method.loop == Method::Loop::Rows) most = std::min<int64_t>(most, method.tile_rows);
  // A reduction over rows always gets at least two tiles. With only one, the finishing kernel would have other source,
  // and a change of M could then cause a compile.
  if (problem.reduces_rows && method.loop == Method::Loop::Packed) most = std::min(most, problem.rows - 1);
  const int64_t unit = most < method.packed_rows() ? method.tile_rows : method.packed_rows();
  // A tall tile costs nothing where a group has few rows, and reads b only once where it has more than was planned.
  // Short ones are only needed to share out a few groups among the threads.
  if (problem.groups_rows && method.loop != Method::Loop::Packed)
    return {std::clamp<int64_t>(most, 1, kUnpackedGroupRows)};
  if (problem.groups_rows && problem.batches >= int64_t{2} * problem.processor.threads)
    return {even_piece(std::max(problem.rows, kPackedGroupRows), most, unit)};
  std::set<int64_t> choices = {even_piece(problem.rows, most, unit)};
  for (int64_t limit = unit; limit < most; limit = round_up(std::max(limit * 4 / 3, limit + 1), unit))
    choices.insert(even_piece(problem.rows, limit, unit));
  return choices;
}

// A block must still fit L2, with what streams past it, when another thread on the core takes half of that. One that
// does not fit is read from L3 for every strip, which can take 1.6 times as long. An L2 of 512 KiB or less is filled to
// half, since a narrower block loses more than that risks.
int64_t most_block_bytes(const Processor& processor) {
  return std::max(processor.l2_bytes * 3 / 8, std::min<int64_t>(processor.l2_bytes / 2, 256 << 10));
}

void size_blocks(Candidate& blocking, const Problem& problem) {
  const Method& method = blocking.method;
  const DType operand = problem.operand_dtype;
  blocking.block_columns = blocking.columns;
  if (method.loop != Method::Loop::Packed) return;
  blocking.block_columns = even_piece(
      blocking.columns, most_block_bytes(problem.processor) / blocking.column_bytes(blocking.block_k, operand),
      method.tile_columns);
  const int64_t all_bytes = blocking.panel_bytes(operand);
  const bool keeps_b =
      all_bytes <= blocking.block_bytes(operand) || (all_bytes <= kMostKeptBytes && blocking.rows < problem.rows);
  blocking.keeps_b = keeps_b ? 1 : 0;
}

using Ranked = std::vector<std::pair<double, Candidate>>;

// Every blocking that has one of these widths, with its cycles.
Ranked estimate_all(const Problem& problem, const Pairs& widths) {
  const CostModel model(problem);
  const Pairs k_splits = problem.magnifies_errors ? Pairs{steady_k_choice(problem)} : k_choices(problem);
  Ranked ranked;
  Candidate blocking{problem.method};
  for (const auto& [groups, width] : widths) {
    blocking.groups = groups;
    blocking.width = width;
    blocking.columns = problem.parts * groups * width;
    for (const int64_t rows : row_choices(problem, blocking)) {
      blocking.rows = rows;
      for (const auto& [slice_k, block_k] : k_splits) {
        blocking.slice_k = slice_k;
        blocking.slices = ceil_div(problem.k, slice_k);
        blocking.block_k = block_k;
        blocking.whole_panel = problem.whole_panel || blocking.slices > 1;
        size_blocks(blocking, problem);
        const double cycles = model.cycles(blocking);
        ranked.emplace_back(cycles, blocking);
      }
    }
  }
  return ranked;
}

Candidate fastest(const Ranked& ranked) { return std::ranges::min(ranked, {}, &Ranked::value_type::first).second; }

std::string name_of(const Candidate& x) { return text_of(x.rows, "x", x.columns, "x", x.block_k, "/", x.slices); }

// Trying every width would take most of a new size's time. So the width is chosen once for all sizes that are near each
// other, and only the rest for each.
class Search {
 public:
  Candidate best(const Problem& problem) {
    Pairs widths = column_choices(problem);
    if (widths.size() > 1) widths = {width_for(problem.coarsened(), widths)};
    return fastest(estimate_all(problem, widths));
  }

 private:
  static constexpr std::size_t kMostRemembered = 256;

  Pairs::value_type width_for(const Problem& problem, const Pairs& widths) {
    Shape key = problem.stream_row_bytes;
    key.insert(key.end(),
               {problem.rows, problem.groups, problem.columns, problem.k, problem.batches, problem.a_row_bytes});
    {
      const std::lock_guard lock(memo_mutex());
      if (const auto found = known_.find(key); found != known_.end()) return found->second;
    }
    const Candidate best = fastest(estimate_all(problem, widths));
    const std::lock_guard lock(memo_mutex());
    if (known_.size() == kMostRemembered) known_.clear();
    return known_[key] = {best.groups, best.width};
  }

  std::map<Shape, Pairs::value_type> known_;
};

Shape numbers_of(const Candidate& x) {
  return {x.rows,          x.groups,  x.width,   x.slices > 1 ? x.slice_k : 0,
          x.block_columns, x.block_k, x.keeps_b, x.tiles_per_task};
}

// Whatever must follow the stage's extents is worked out from them, so the choice is right at any size.
Blocking blocking_of(const Sizes& chosen, const Problem& problem, const ProductStage& stage, const Size& k) {
  const Method& method = problem.method;
  const bool packs = method.loop == Method::Loop::Packed;
  const bool is_sliced = chosen[3] != 0;
  Blocking blocking{{method, problem.whole_panel || is_sliced}, {}};
  blocking.is_steady = problem.magnifies_errors && packs;
  blocking.rows = chosen[0];
  blocking.groups = problem.whole_groups ? stage.extent(kGroup) : stage.extent(kGroup) == 1 ? 1 : chosen[1];
  blocking.width = problem.whole_columns ? round_up(stage.extent(kColumn), method.lanes) : chosen[2];
  blocking.columns = problem.parts * blocking.groups * blocking.width;
  blocking.slice_k = is_sliced ? chosen[3] : k;
  blocking.slices = is_sliced ? ceil_div(k, blocking.slice_k) : 1;
  blocking.block_columns = packs ? chosen[4] : blocking.columns;
  const int unit = method.lanes * method.k_per_word(stage.operand_dtype);
  blocking.block_k = packs ? min(blocking.slice_k, round_up(chosen[5], unit)) : blocking.slice_k;
  blocking.keeps_b = chosen[6];
  blocking.tiles_per_task = chosen[7];
  return blocking;
}

}  // namespace

Blocking choose_blocking(const Lowering& lowering, const ProductStage& stage, const Method& method, bool whole_panel,
                         const Processor& processor, const std::string& name) {
  Sizes sizes;
  const Problem problem(lowering, stage, method, whole_panel, processor, sizes);
  const Problem example = problem.at(sizes.examples());
  Ranked ranked = estimate_all(example, column_choices(example));
  std::ranges::stable_sort(ranked, {}, &Ranked::value_type::first);

  const auto search = std::make_shared<Search>();
  const auto choose = [problem, search, name](std::span<const int64_t> values) {
    const Problem sized = problem.at(values);
    for (const auto& [cycles, candidate] : name.empty() ? Ranked{} : estimate_all(sized, column_choices(sized))) {
      if (name_of(candidate) == name) return candidate;
    }
    return search->best(sized);
  };
  const Sizes chosen = sizes::GuardScope::choose(sizes, [choose](auto values) { return numbers_of(choose(values)); });
  Blocking blocking = blocking_of(chosen, problem, stage, planned_k(stage));
  blocking.names = {name_of(choose(sizes.examples()))};
  for (int i = 0; i < std::min(length(ranked), kListedBlockings); ++i) {
    if (name_of(ranked[i].second) != blocking.names[0]) blocking.names.push_back(name_of(ranked[i].second));
  }
  return blocking;
}

}  // namespace postlude::codegen::cpu
