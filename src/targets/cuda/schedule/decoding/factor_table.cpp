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
  for (const ValueId id : cone_of(decoding.factors, factor.value)) {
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

std::set<ValueId> cone_of(const Program& program, ValueId root) {
  std::set<ValueId> cone = {root};
  for (auto next = cone.rbegin(); next != cone.rend(); ++next)
    cone.insert(program[*next].operands.begin(), program[*next].operands.end());
  return cone;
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
