#include "targets/cpu/schedule/inline_scale.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

// Where each of an integer's low four bytes comes from. No compute type is narrower, so these bytes never wrap.
struct ByteSource {
  enum Kind : std::uint8_t { Zero, Memory, Other } kind = Other;
  Affine address{};  // in bytes of the fields' buffer
};
using ByteSources = std::array<ByteSource, 4>;

// Follows the loads, masks and shifts that a view of bytes as a wider dtype is spelled with.
std::vector<ByteSources> trace_bytes(const Decoding& decoding) {
  const Program& program = decoding.factors;
  std::vector<ByteSources> all(program.value_count());
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& instruction = program[id];
    const std::vector<ValueId>& operands = instruction.operands;
    if (!is_integer(instruction.type)) continue;
    const bool applies = instruction.opcode == Opcode::Apply;
    const bool by_constant = applies && program[operands.back()].opcode == Opcode::Constant;
    const std::uint64_t constant = by_constant ? program[operands.back()].value.bits : 0;
    for (int byte = 0; byte < length(all[id]); ++byte) {
      ByteSource& source = all[id].at(byte);
      const auto of = [&](int side, int place) { return all[operands[side]].at(place); };
      if (instruction.opcode == Opcode::Load && instruction.buffer == decoding.buffer && operands.empty()) {
        const int width = bytes_of(decoding.stored_dtype);
        if (byte < width) source = {ByteSource::Memory, instruction.index * width + Affine{byte}};
      } else if (instruction.opcode == Opcode::Convert && is_integer(instruction.through)) {
        if (byte < bytes_of(instruction.through)) source = of(0, byte);
      } else if (by_constant && instruction.op == Op::And) {
        const std::uint64_t mask = constant >> (8 * byte) & 0xFF;
        source = mask == 0xFF ? of(0, byte) : ByteSource{mask == 0 ? ByteSource::Zero : ByteSource::Other};
      } else if (by_constant && instruction.op == Op::ShiftLeft && constant % 8 == 0 && constant < 32) {
        const int from = byte - static_cast<int>(constant / 8);
        source = from < 0 ? ByteSource{ByteSource::Zero} : of(0, from);
      } else if (applies && instruction.op == Op::Or) {
        if (of(0, byte).kind == ByteSource::Zero) source = of(1, byte);
        if (of(1, byte).kind == ByteSource::Zero) source = of(0, byte);
      }
    }
  }
  return all;
}

// Whether an address in bytes advances with the fields along each coordinate.
bool moves_with_fields(const Affine& address, const Decoding& decoding) {
  return std::ranges::all_of(std::array{Coordinate::K, Coordinate::Line, Coordinate::Matrix}, [&](Coordinate along) {
    const Packing& packing = decoding.along(along);
    if (along != Coordinate::K && packing.period() > 1) return false;
    Size stride = 0;
    for (const auto& [axis, bytes] : address.terms) {
      const CoordinateDigit& digit = decoding.digits.at(axis);
      if (digit.coordinate != along) continue;
      if (digit.wraps || digit.step != packing.period()) return false;
      stride = 8 * bytes;
    }
    return stride == packing.stride;
  });
}

}  // namespace

std::optional<InlineScale> find_inline_scale(const Decoding& decoding) {
  if (!decoding.scale) return std::nullopt;
  const Instruction& scale = decoding.factors[decoding.scale->value];
  if (scale.opcode != Opcode::Reinterpret ||
      !contains(std::array{DType::Float16, DType::BFloat16, DType::Float32}, scale.through))
    return std::nullopt;
  const ByteSources sources = trace_bytes(decoding)[scale.operands[0]];
  const Affine& first = sources[0].address;
  for (int byte = 0; byte < bytes_of(scale.through); ++byte) {
    if (sources.at(byte).kind != ByteSource::Memory || sources.at(byte).address != first + Affine{byte})
      return std::nullopt;
  }
  if (!moves_with_fields(first, decoding)) return std::nullopt;
  return InlineScale{scale.through, (first.constant - floor_div(decoding.origin, 8)).value()};
}

}  // namespace postlude::codegen::cpu
