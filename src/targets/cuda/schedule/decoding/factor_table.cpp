#include "targets/cuda/schedule/decoding/factor_table.hpp"

#include <numeric>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kMostEntriesPerLane = 16;
constexpr int kShortestKRun = 8;  // a thread's place among eight values of K depends on its lane

bool is_nearer_along_k(const Decoding& decoding, const Factor& factor) {
  std::optional<std::pair<Size, Coordinate>> nearest;
  for (const ValueId id : decoding.factors.cone(factor.value)) {
    if (decoding.factors[id].opcode != Opcode::Load) continue;
    for (const auto& [axis, stride] : decoding.factors[id].index.terms) {
      const CoordinateDigit& digit = decoding.digits.at(axis);
      const bool is_finest = digit.step == (digit.coordinate == Coordinate::K ? factor.k_run : factor.line_run);
      if (is_finest && (!nearest || abs(stride) < nearest->first)) nearest = {abs(stride), digit.coordinate};
    }
  }
  return nearest && nearest->second == Coordinate::K;
}

}  // namespace

bool varies_along_k(const Decoding& decoding, ValueId id) {
  return std::ranges::any_of(decoding.factors.variance(id),
                             [&](Axis axis) { return decoding.digits.at(axis).coordinate == Coordinate::K; });
}

std::vector<ValueId> early_loads(const Decoding& decoding, const FactorTable& table) {
  const Program& program = decoding.factors;
  const auto is_load = [&](ValueId id) { return program[id].opcode == Opcode::Load; };
  std::vector<ValueId> loads;
  for (const ValueId id : program.cone(table.factor.value)) {
    if (is_load(id) && !table.staged_loads.contains(id) && !program.variance(id).empty() &&
        std::ranges::count_if(program.cone(id), is_load) == 1)
      loads.push_back(id);
  }
  return loads;
}

bool may_load_vectors(const Decoding& decoding, const FactorTable& table, const std::vector<Buffer>& buffers) {
  const int count = table.entries_per_lane();
  if (count == 1 || table.ks % count != 0 || !table.k_first || !table.staged_loads.empty() ||
      decoding.extent(Coordinate::K) % (count * table.k_run) != 0)
    return false;
  return std::ranges::all_of(early_loads(decoding, table), [&](ValueId id) {
    const Instruction& load = decoding.factors[id];
    const Buffer& buffer = buffers[load.buffer];
    const auto keeps_vectors = [&](const auto& term) {
      const CoordinateDigit& digit = decoding.digits.at(term.first);
      const bool is_finest = digit.coordinate == Coordinate::K && digit.step == table.k_run;
      return is_finest ? term.second == 1 && (!digit.wraps || decoding.factors.extents[term.first] % count == 0)
                       : term.second % count == 0 &&
                             (digit.coordinate != Coordinate::K || digit.step % (count * table.k_run) == 0);
    };
    const bool is_dense = std::ranges::any_of(load.index.terms, [](const auto& term) { return term.second == 1; });
    return !varies_along_k(decoding, id) ||
           (load.operands.empty() && is_dense && buffer.alignment % (count * bytes_of(buffer.dtype)) == 0 &&
            load.index.constant % count == 0 && std::ranges::all_of(load.index.terms, keeps_vectors));
  });
}

std::optional<FactorTable> plan_factor_table(const Decoding& decoding, const Factor& factor, FactorTable::Form form,
                                             const WarpLines& lines, int depth) {
  const int64_t aligned = std::gcd(factor.line_run, lines.alignment);
  const int line_run = factor.line_run == Factor::kEndless ? lines.count
                       : aligned % lines.step == 0 ? static_cast<int>(std::gcd(aligned / lines.step, lines.count))
                                                   : 1;
  int k_run = factor.k_run == Factor::kEndless ? depth : static_cast<int>(std::gcd(factor.k_run, depth));
  if (k_run < kShortestKRun) k_run = 1;
  const FactorTable table{
      factor, form, lines.count / line_run, line_run, depth / k_run, k_run, is_nearer_along_k(decoding, factor)};
  return table.entries_per_lane() <= kMostEntriesPerLane ? std::optional(table) : std::nullopt;
}

}  // namespace postlude::codegen::cuda
