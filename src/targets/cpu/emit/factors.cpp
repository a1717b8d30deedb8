#include "codegen/digit_names.hpp"
#include "lowering/decoding/value_facts.hpp"
#include "targets/cpu/emit/decoding.hpp"
#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kLargestExponent = 252;  // that `power_of_two` takes

// The lanes of a vector are consecutive cells of one row. The printer's coordinates are the first lane's digits.
class FactorEmitter {
 public:
  FactorEmitter(Code& code, const std::string& name, const Lowering& lowering, const Decoding& decoding,
                const Decoder& decoder, ParameterBlock& parameters)
      : code_(code),
        name_(name),
        decoding_(decoding),
        program_(decoding.factors),
        decoder_(decoder),
        facts_(program_, lowering.buffers),
        printer_(program_, lowering, parameters, digit_names(decoding), name + "_") {
    for (const auto& [axis, digit] : decoding.digits) {
      if (digit.coordinate == decoder.lane_coordinate) lane_digits_.insert(axis);
    }
  }

  void emit() {
    code_.open("static void $(const DecodingTask& task, const Weight& weight, const FactorRequest& wanted)", name_);
    code_.line("// Copies, so that the compiler knows that no store changes them.");
    code_.line("const Parameters p = *static_cast<const Tile&>(task).parameters;");
    code_.line("const FactorRequest request = wanted;");
    code_.line("char* const scratch = static_cast<const Tile&>(task).scratch;");
    code_.line("f32* factors = request.factors - request.first_cell;");
    declare_digits(Coordinate::Matrix, "weight.matrix", 1);
    code_.open("for (i64 i = 0; i < request.rows; ++i)");
    declare_digits(decoder_.row_coordinate(), "request.first_row + i * request.row_step", 1);
    code_.open("for_each_vector(request.first_cell, request.end_cell, [&](i64 cell, int count) ALWAYS_INLINE");
    declare_digits(decoder_.lane_coordinate, "cell", decoder_.run);
    for (ValueId id = 0; id < program_.value_count(); ++id) define(id);
    int count = 0;
    for (const auto& factor :
         {decoder_.has_offset ? decoding_.offset : std::nullopt, decoding_.scale, decoding_.bias}) {
      if (factor)
        code_.line("store_whole(factors + $ * request.pitch + cell, $);", count++, Printer::name(factor->value));
    }
    code_.close(");");
    code_.line("factors += $ * request.pitch;", count);
    code_.close();
    code_.close("\n");
  }

 private:
  // What a digit is taken modulo, or zero if it never wraps.
  int64_t radix(Axis axis) const { return decoding_.digits.at(axis).wraps ? program_.extents[axis].value() : 0; }
  int64_t cells_per_step(Axis axis) const { return decoding_.digits.at(axis).step / decoder_.run; }

  // `counter` is the coordinate, divided by `unit`.
  void declare_digits(Coordinate coordinate, std::string_view counter, int64_t unit) {
    for (const auto& [axis, digit] : decoding_.digits) {
      if (digit.coordinate != coordinate) continue;
      code_.line("const i64 $ = u64($) / $$;", printer_.coordinate(axis), counter, digit.step / unit,
                 digit.wraps ? text_of(" % ", radix(axis)) : "");
    }
  }

  // If an index grows equally from each cell to the next, the digit whose stride that is.
  std::optional<Axis> linear_digit(const Affine& index) const {
    std::map<int64_t, Axis> by_step;
    for (const Axis axis : index.axes() & lane_digits_) by_step[cells_per_step(axis)] = axis;
    int64_t expected = 1;
    for (const auto& [step, axis] : by_step) {
      if (step != expected || index[axis] != index[by_step.at(1)] * step) return std::nullopt;
      expected = step * radix(axis);
    }
    return expected == 0 ? std::optional(by_step.at(1)) : std::nullopt;
  }

  // The terms whose sum is how far each lane's index is from the first lane's.
  std::vector<std::string> lane_offsets(const Affine& index, const std::function<std::string(Axis)>& stride) const {
    std::vector<std::string> terms;
    for (const Axis axis : index.axes() & lane_digits_)
      terms.push_back(
          fill_in("digit_offsets<$, $>(cell) * V<i64>($)", cells_per_step(axis), radix(axis), stride(axis)));
    return terms;
  }

  // A scale that is stored as an exponent needs no polynomial.
  void define(ValueId id) {
    const Instruction& instruction = program_[id];
    if (instruction.opcode == Opcode::Apply && instruction.op == Op::Exp2 && instruction.type == DType::Float32) {
      const std::optional<IntegerRange>& range = facts_.range(instruction.operands[0]);
      if (range && range->low >= -kLargestExponent && range->high <= kLargestExponent)
        return printer_.declare(code_, id, fill_in("power_of_two($)", Printer::name(instruction.operands[0])));
    }
    printer_.define(code_, id, [&](ValueId value) { return access(value); });
  }

  // Whether the program also makes this load of a byte, but `distance` bytes on.
  bool loads_neighbour(Instruction load, int distance) const {
    load.index.constant += distance;
    for (ValueId id = 0; id < program_.value_count(); ++id) {
      if (program_[id] == load) return true;
    }
    return false;
  }

  // A wider value that is viewed in a buffer of bytes is spelled as a load of each of them.
  std::optional<std::string> load_with_neighbours(const Instruction& load, Axis lane_digit) {
    if (load.opcode != Opcode::Load || printer_.buffer(load.buffer).dtype != DType::UInt8) return std::nullopt;
    int before = 0;
    int after = 0;
    while (loads_neighbour(load, -before - 1)) ++before;
    while (loads_neighbour(load, after + 1)) ++after;
    const int bytes = before + 1 + after;
    if (bytes != 2 && bytes != 4) return std::nullopt;
    const Affine first = load.index + Affine{-before};
    const std::string address = printer_.address(load.buffer, first);
    return fill_in("load_neighbour<$>($, $, count, $)", bytes, address, printer_.stride(load.buffer, first, lane_digit),
                   before);
  }

  std::string access(ValueId id) {
    const Instruction& instruction = program_[id];
    const Affine& index = instruction.index;
    if ((program_.variance(id) & lane_digits_).empty()) return access_lanes(printer_, id, std::nullopt);
    const std::optional<Axis> linear = linear_digit(index);
    const bool has_operands = !instruction.operands.empty();
    if (instruction.opcode == Opcode::Check) return access_lanes(printer_, id, *lane_digits_.begin());
    if (linear && !has_operands) {
      const std::optional<std::string> merged = load_with_neighbours(instruction, *linear);
      return merged ? *merged : access_lanes(printer_, id, linear);
    }
    if (instruction.opcode == Opcode::Iota) {
      const std::string first = printer_.position(index);
      return fill_in("V<i64>($) + $", first,
                     join(lane_offsets(index, [&](Axis axis) { return printer_.step(index, axis); }), " + "));
    }
    const std::string first = printer_.address(instruction.buffer, index);
    std::vector<std::string> offsets =
        lane_offsets(index, [&](Axis axis) { return printer_.stride(instruction.buffer, index, axis); });
    if (has_operands) offsets.push_back(Printer::name(instruction.operands[0]));
    return fill_in("gather_cells<$>($, count, $)", printer_.stored_type(instruction.buffer), first,
                   join(offsets, " + "));
  }

  Code& code_;
  const std::string& name_;
  const Decoding& decoding_;
  const Program& program_;
  const Decoder& decoder_;
  ValueFacts facts_;
  Printer printer_;
  Axes lane_digits_;
};

}  // namespace

void emit_factors(Code& code, const std::string& name, const Lowering& lowering, const Decoding& decoding,
                  const Decoder& decoder, ParameterBlock& parameters) {
  FactorEmitter(code, name, lowering, decoding, decoder, parameters).emit();
}

}  // namespace postlude::codegen::cpu
