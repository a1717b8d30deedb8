#include "lowering/decoding/recognise.hpp"

#include "lowering/axes.hpp"
#include "lowering/decoding/fold_indices.hpp"
#include "lowering/decoding/packed_fields.hpp"
#include "lowering/decoding/value_facts.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"
#include "transforms/dequantisation.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

constexpr int kShortestRun = 16;  // of elements that share a factor
constexpr int kLargestTable = 16;
constexpr int kMostInstructions = 1024;

// The operand's scalar program, with one axis for each digit of its coordinates.
Program scalarise_operand(Lowering& lowering, NodeId operand, int side, Decoding& decoding, Coordinates& coordinates) {
  const Sizes& shape = lowering.graph[operand].shape;
  const Size k = shape.end()[-1 - side];
  const Size lines = side == 0 ? element_count({shape.begin(), shape.end() - 1}) : shape.back();
  decoding.extents = {k, lines, side == 0 ? 1 : element_count({shape.begin(), shape.end() - 2})};

  Scalariser scalariser(lowering, Scalariser::Mode::Decode);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep({decoding.extents.begin(), decoding.extents.end()});
  const Point outer = side == 0
                          ? indexer.before_reshape({point[1]}, {lines}, {shape.begin(), shape.end() - 1})
                          : indexer.before_reshape({point[2]}, {decoding.extents[2]}, {shape.begin(), shape.end() - 2});
  Point place = outer;
  place.push_back(point[0]);
  if (side == 1) place.push_back(point[1]);
  scalariser.program().stores = {{0, {}, scalariser.value_at(operand, place)}};
  if (scalariser.program().value_count() > kMostInstructions) throw Unfusable{"it is computed"};

  for (int i = 0; i < length(point); ++i) coordinates.at(i) = indexer.resolve(point[i].affine);
  Program program = fold_indices(scalariser.finish(), {}, {&coordinates[0], &coordinates[1], &coordinates[2]});
  // Only a coordinate's outermost digit may be cut short.
  for (const Affine& coordinate : coordinates) {
    for (const auto& [axis, step] : coordinate.terms) {
      const auto overlaps = [&, axis = axis, step = step](const auto& other) {
        return other.second > step && other.second % (step * program.extents[axis]) != 0;
      };
      if (std::ranges::any_of(coordinate.terms, overlaps)) throw Unfusable{"its groups do not line up with its words"};
    }
  }
  return program;
}

// Takes an operand's program apart into a function of one field, and the arithmetic with factors that follows it.
class Recogniser {
 public:
  Recogniser(Lowering& lowering, NodeId operand, int side)
      : buffers_(lowering.buffers),
        dtype_(lowering.graph[operand].dtype),
        program_(scalarise_operand(lowering, operand, side, decoding_, coordinates_)),
        factors_(program_),
        facts_(program_, buffers_) {}

  Decoding run() {
    std::vector<Step> steps;
    ValueId core = program_.stores[0].value;
    for (std::optional<Step> step; (step = last_step_of(core)); core = step->input) steps.push_back(*step);
    Program fields = program_;
    fields.stores[0].value = core;
    read_values(find_packed_fields(fields.transformed(fields.extents, {}), coordinates_, buffers_, decoding_),
                program_[core].type);
    for (; !steps.empty(); steps.pop_back()) take(steps.back());
    finish_factors();
    return std::move(decoding_);
  }

 private:
  // An instruction that takes a value of each element, and perhaps a factor.
  struct Step {
    ValueId id;
    ValueId input;
    std::optional<ValueId> factor{};
  };

  static Size run_of(const Program& program, ValueId id, const Affine& coordinate) {
    Size run = Factor::kEndless;
    for (const Axis axis : program.variance(id) & coordinate.axes()) run = min(run, coordinate[axis]);
    return run;
  }

  bool is_shared(ValueId id) const {
    return max(run_of(program_, id, coordinates_[0]), run_of(program_, id, coordinates_[1])) >= kShortestRun;
  }

  // Arithmetic on integers that needs only constants is left to the field's own table of values.
  std::optional<Step> last_step_of(ValueId id) const {
    const Instruction& instruction = program_[id];
    const std::vector<ValueId>& operands = instruction.operands;
    const bool applies = instruction.opcode == Opcode::Apply;
    std::optional<Step> step;
    if (instruction.opcode == Opcode::Convert || (applies && instruction.op == Op::Neg)) {
      step = {id, operands[0]};
    } else if (applies && contains(std::array{Op::Add, Op::Sub, Op::Mul, Op::Div}, instruction.op)) {
      const int side = is_shared(operands[1]) ? 1 : 0;
      if (!is_shared(operands[side]) || is_shared(operands[1 - side]) || (instruction.op == Op::Div && side == 0))
        return std::nullopt;
      step = {id, operands[1 - side], operands[side]};
      if (is_floating(instruction.type) || reads_memory(operands[side])) return step;
    }
    return step && last_step_of(step->input) ? step : std::nullopt;
  }

  bool reads_memory(ValueId id) const {
    return std::ranges::any_of(program_.cone(id),
                               [&](ValueId value) { return program_[value].opcode == Opcode::Load; });
  }

  // Chooses the encoding that gives the codes these values.
  void read_values(const std::vector<ValueId>& values, DType type) {
    Program& table = decoding_.table;
    for (const ValueId value : values) table.stores.push_back({0, {}, table.convert(value, DType::Float32)});
    const ValueFacts facts(table, buffers_);
    number_ = facts.range(values[0]);
    for (const ValueId value : values) {
      const std::optional<IntegerRange>& own = facts.range(value);
      number_ = own && number_
                    ? std::optional(IntegerRange{std::min(number_->low, own->low), std::max(number_->high, own->high)})
                    : std::nullopt;
    }
    const auto all_codes = [&](auto test) {
      for (int code = 0; code < length(values); ++code) {
        if (table[values[code]].opcode != Opcode::Constant || !test(code)) return false;
      }
      return true;
    };
    const int half = length(values) / 2;
    for (const Encoding encoding : {Encoding::Unsigned, Encoding::Signed}) {
      const auto is_linear = [&](int code) {
        const int number = encoding == Encoding::Signed && code >= half ? code - 2 * half : code;
        return facts.range(values[code])->low == facts.range(values[0])->low + number;
      };
      if (!number_ || !holds(DType::Float32, *number_) || !all_codes(is_linear)) continue;
      decoding_.encoding = encoding;
      if (const Int128 zero = facts.range(values[0])->low; zero != 0)
        offset_ = factors_.number(static_cast<double>(zero), DType::Float32);
      table = {};
      return;
    }
    for (const auto& [encoding, format] :
         {std::pair{Encoding::E4M3, DType::Float8E4M3}, std::pair{Encoding::E5M2, DType::Float8E5M2}}) {
      const auto is_same = [&, format = format](int code) {
        return table[values[code]].value == convert(read_scalar(&code, format), format, type);
      };
      if (decoding_.bits != 8 || !is_floating(type) || !all_codes(is_same)) continue;
      decoding_.encoding = encoding;
      table = {};
      return;
    }
    if (length(values) > kLargestTable)
      throw Unfusable{"its bytes are not integers or fp8, and a table has at most 16 values"};
    decoding_.encoding = Encoding::Table;
    decoding_.is_table_exact = std::ranges::all_of(values, [&](ValueId id) { return facts.is_exact_in(dtype_, id); });
    is_table_float32_ = std::ranges::all_of(values, [&](ValueId id) { return facts.is_exact_in(DType::Float32, id); });
    table = table.transformed({}, {});
  }

  // Only a rounding to the product's own dtype may be skipped, and an integer must not wrap.
  void take(const Step& step) {
    const Instruction& instruction = program_[step.id];
    const bool is_cast = instruction.opcode == Opcode::Convert;
    const DType dtype = is_cast ? instruction.through : instruction.type;
    if (step.factor) {
      // Factors and tables are kept in float32, which may have neither the range nor the digits that these need.
      if (dtype == DType::Float64 && !(is_table_float32_ && facts_.is_exact_in(DType::Float32, *step.factor)))
        throw Unfusable{"it is computed from float64 values"};
      const std::optional<IntegerRange>& factor = facts_.range(*step.factor);
      const bool is_first = instruction.operands[0] == step.input;
      number_ = number_ && factor
                    ? range_of(instruction.op, is_first ? *number_ : *factor, is_first ? *factor : *number_)
                    : std::nullopt;
    } else if (!is_cast && number_) {
      number_ = {-number_->high, -number_->low};
    }
    if (!number_ || !holds(dtype, *number_) || !holds(DType::Float32, *number_)) {
      if (!is_floating(dtype)) throw Unfusable{text_of("its ", name_of(dtype), " arithmetic may wrap or round")};
      if (dtype != dtype_ && bytes_of(dtype) < 4) throw Unfusable{text_of("it is rounded to ", name_of(dtype))};
      number_.reset();
    }
    if (is_cast) return;
    if (!step.factor || (instruction.op == Op::Sub && instruction.operands[1] == step.input))
      multiply(Op::Mul, factors_.number(-1, DType::Float32));
    if (!step.factor) return;
    ValueId factor = factors_.convert(*step.factor, DType::Float32);
    if (instruction.op == Op::Mul || instruction.op == Op::Div) return multiply(instruction.op, factor);
    if (instruction.op == Op::Sub && instruction.operands[0] == step.input) factor = factors_.apply(Op::Neg, {factor});
    std::optional<ValueId>& term = scale_ ? bias_ : offset_;
    term = term ? factors_.apply(Op::Add, {*term, factor}) : factor;
  }

  void multiply(Op op, ValueId factor) {
    if (bias_) bias_ = factors_.apply(op, {*bias_, factor});
    scale_ = !scale_ && op == Op::Mul
                 ? factor
                 : factors_.apply(op, {scale_.value_or(factors_.number(1, DType::Float32)), factor});
  }

  void finish_factors() {
    const std::array found = {std::pair{offset_, &decoding_.offset}, std::pair{scale_, &decoding_.scale},
                              std::pair{bias_, &decoding_.bias}};
    factors_.stores.clear();
    for (const auto& [value, factor] : found) {
      if (value) factors_.stores.push_back({0, {}, *value});
    }
    Program& factors = decoding_.factors =
        merge_axes(factors_.transformed(factors_.extents, {}), {&coordinates_[0], &coordinates_[1], &coordinates_[2]});
    const ValueFacts facts(factors, buffers_);
    auto store = factors.stores.begin();
    for (const auto& [value, factor] : found) {
      if (!value) continue;
      const ValueId id = store++->value;
      *factor = {id, run_of(factors, id, coordinates_[0]).value(), run_of(factors, id, coordinates_[1]).value(),
                 facts.is_exact_in(dtype_, id), facts.range(id)};
      if (std::max((*factor)->k_run, (*factor)->line_run) < kShortestRun)
        throw Unfusable{"it is scaled along both its rows and its columns"};
    }
    for (int i = 0; i < length(coordinates_); ++i) {
      for (const Axis axis : coordinates_.at(i).axes() & axes_in(factors)) {
        const Size step = coordinates_.at(i)[axis];
        decoding_.digits[axis] = {static_cast<Coordinate>(i), step.value(),
                                  step * factors.extents[axis] < decoding_.extents.at(i)};
      }
    }
    const auto counts_matrices = [](const auto& digit) { return digit.second.coordinate == Coordinate::Matrix; };
    if (decoding_.along(Coordinate::Matrix).stride == 0 && std::ranges::none_of(decoding_.digits, counts_matrices))
      decoding_.extents[2] = 1;
  }

  const std::vector<Buffer>& buffers_;
  DType dtype_;
  Decoding decoding_;
  Coordinates coordinates_;
  Program program_;
  Program factors_;  // the same program, to which the factors are added
  ValueFacts facts_;
  std::optional<IntegerRange> number_;  // of the value so far, while that is a whole number
  bool is_table_float32_ = true;
  std::optional<ValueId> offset_;
  std::optional<ValueId> scale_;
  std::optional<ValueId> bias_;
};

}  // namespace

std::variant<SharedDecoding, std::string> as_decoding(Lowering& lowering, NodeId operand, int side) try {
  // A quick test spares most operands the rest, and the guards on sizes that it would leave.
  if (!transforms::may_be_quantised(lowering.graph, operand)) return "";
  return std::make_shared<const Decoding>(Recogniser(lowering, operand, side).run());
} catch (const Unfusable& obstacle) {
  return obstacle.reason;
}

std::optional<bool> is_packed_along_k(Lowering& lowering, NodeId b) try {
  Decoding decoding;
  Coordinates coordinates;
  const Program program = scalarise_operand(lowering, b, 1, decoding, coordinates);
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Affine& address = program[id].index;
    const Axes along_k = address.axes() & coordinates[0].axes();
    const Axes along_lines = address.axes() & coordinates[1].axes();
    if (program[id].opcode != Opcode::Load || along_k.empty() || along_lines.empty()) continue;
    const auto nearest = [&](const Axes& axes) {
      return abs(address[*std::ranges::min_element(axes, std::less{}, [&](Axis axis) { return abs(address[axis]); })]);
    };
    return nearest(along_k) < nearest(along_lines);
  }
  return std::nullopt;
} catch (const Unfusable&) {
  return std::nullopt;
}

}  // namespace postlude::lowering
