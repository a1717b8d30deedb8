#include "targets/cuda/schedule/decoding/staged_loads.hpp"

#include <array>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

// Whether a factor is finite where all that it loads is zero.
bool is_finite_at_zero(const Program& program, ValueId factor) {
  constexpr std::array kHarmless = {Op::Add, Op::Sub, Op::Mul, Op::Neg, Op::Exp2, Op::Where};
  return std::ranges::all_of(program.cone(factor), [&](ValueId id) {
    return program[id].opcode != Opcode::Apply || !is_floating(program[id].type) || contains(kHarmless, program[id].op);
  });
}

}  // namespace

std::map<ValueId, int> find_staged_loads(const PackedBoxes& boxes, const Factor& factor, int depth) {
  const Decoding& decoding = *boxes.decoding;
  std::map<ValueId, int> found;
  if (boxes.is_swizzled() || boxes.group_step > 0 || boxes.boxes_across > 1 || boxes.across_lines().period() > 1 ||
      factor.k_run == Factor::kEndless)
    return found;
  // Blocks past the end of K arrive as zeros, and an infinite factor from one would turn the sums into NaN.
  if (!is_finite_at_zero(decoding.factors, factor.value) && decoding.extent(Coordinate::K) % depth != 0) return found;
  for (const ValueId id : decoding.factors.cone(factor.value)) {
    const Instruction& load = decoding.factors[id];
    if (load.opcode != Opcode::Load || load.buffer != decoding.buffer || !load.operands.empty()) continue;
    const int size = bytes_of(decoding.stored_dtype);
    // It must be the same byte of every block, so its address has one term for each coordinate that has several blocks.
    int coordinates = 0;
    for (const Coordinate coordinate : {Coordinate::K, Coordinate::Line, Coordinate::Matrix})
      coordinates += decoding.extent(coordinate) > decoding.along(coordinate).period() ? 1 : 0;
    const bool follows_blocks = std::ranges::all_of(load.index.terms, [&](const auto& term) {
      const CoordinateDigit& digit = decoding.digits.at(term.first);
      const Packing& packing = decoding.along(digit.coordinate);
      return !digit.wraps && digit.step == packing.period() && 8 * size * term.second == packing.stride;
    });
    const int64_t byte = (size * load.index.constant - (decoding.origin - boxes.lead_bits) / 8).value();
    if (!follows_blocks || length(load.index.terms) != coordinates || byte < 0 || 8 * (byte + size) > boxes.lead_bits)
      continue;
    found[id] = static_cast<int>(byte);
  }
  return found;
}

}  // namespace postlude::codegen::cuda
