#include "lowering/decoding/packed_fields.hpp"

#include "lowering/decoding/bit_field.hpp"
#include "lowering/decoding/fold_indices.hpp"
#include "lowering/stage.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// A pattern of fields must repeat within this many elements, which is as deep as a GPU's stage can be.
constexpr int kLongestPeriod = 256;
constexpr int kMostSelections = 512;

const char* const kIrregular = "its fields are not packed in a pattern that repeats within 256 elements";

// Numbers for the *selectors*: the axes that choose among the fields of a word, as by a shift or a `stack`.
using Selection = std::map<Axis, int64_t>;

std::vector<Selection> list_selections(const Program& program, const Coordinates& coordinates) {
  Axes selectors;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode != Opcode::Iota) continue;
    for (const Axis axis : program[id].index.axes()) {
      const Size step = coordinates[0][axis] + coordinates[1][axis];
      // An outer digit may appear too, in an index that turns out to be affine once the selectors are fixed.
      const bool is_outermost = std::ranges::none_of(coordinates, [&](const Affine& coordinate) {
        return coordinate[axis] != 0 &&
               std::ranges::any_of(coordinate.terms, [&](const auto& term) { return term.second > step; });
      });
      if (step > 0 && !is_outermost && step * program.extents[axis] <= kLongestPeriod) selectors.insert(axis);
    }
  }
  std::vector<Selection> selections = {{}};
  for (const Axis axis : selectors) {
    if (selections.size() * program.extents[axis] > kMostSelections) throw Unfusable{kIrregular};
    std::vector<Selection> longer;
    for (Selection& selection : selections) {
      for (selection[axis] = 0; selection[axis] < program.extents[axis]; ++selection[axis]) longer.push_back(selection);
    }
    selections = std::move(longer);
  }
  return selections;
}

class PatternFinder {
 public:
  PatternFinder(const Program& program, const std::map<Selection, BitField>& fields)
      : extents_(program.extents), fields_(fields), first_(fields.begin()->second.position) {}

  /// The shortest period is the step of some digit, above which the position is linear in the coordinate.
  Packing packing_along(const Affine& coordinate, Size& origin) const {
    std::vector<Axis> digits;
    for (const Axis axis : coordinate.axes()) digits.push_back(axis);
    if (digits.empty()) return {};
    std::ranges::sort(digits, std::less{}, [&](Axis axis) { return coordinate[axis]; });
    const auto is_linear_from = [&](Axis lowest) {
      return std::ranges::all_of(digits, [&](Axis axis) {
        return coordinate[axis] < coordinate[lowest] ||
               (!is_selector(axis) && first_[axis] * coordinate[lowest] == first_[lowest] * coordinate[axis]);
      });
    };
    const Axis unit = *std::ranges::find_if(digits, is_linear_from);
    if (coordinate[unit] > kLongestPeriod || first_[unit] < 0) throw Unfusable{kIrregular};

    Packing packing{Shape(coordinate[unit].value()), first_[unit]};
    for (int index = 0; index < packing.period(); ++index) {
      Selection selection = fields_.begin()->first;
      for (const Axis axis : digits) {
        if (coordinate[axis] >= coordinate[unit]) break;
        const int64_t digit = index / coordinate[axis].value() % extents_[axis].value();
        if (is_selector(axis)) selection[axis] = digit;
        packing.offsets[index] += digit * first_[axis].value();
      }
      packing.offsets[index] += offset_of(selection).value();
    }
    const int64_t least = std::ranges::min(packing.offsets);
    for (int64_t& offset : packing.offsets) offset -= least;
    origin += least;
    return packing;
  }

  /// Whether the selectors of K and those of the lines move a field independently.
  bool is_separable(const Affine& k) const {
    return std::ranges::all_of(fields_, [&](const auto& entry) {
      std::array<Selection, 2> apart = {entry.first, entry.first};
      for (const auto& [axis, digit] : entry.first) apart[k[axis] == 0 ? 0 : 1][axis] = 0;
      return offset_of(entry.first) == offset_of(apart[0]) + offset_of(apart[1]);
    });
  }

 private:
  bool is_selector(Axis axis) const { return fields_.begin()->first.contains(axis); }
  Size offset_of(const Selection& selection) const { return fields_.at(selection).position.constant - first_.constant; }

  const Sizes& extents_;
  const std::map<Selection, BitField>& fields_;
  Affine first_;
};

}  // namespace

std::vector<ValueId> find_packed_fields(const Program& program, const Coordinates& coordinates,
                                        const std::vector<Buffer>& buffers, Decoding& decoding) {
  std::map<Selection, BitField> fields;
  for (const Selection& selection : list_selections(program, coordinates)) {
    const Program selected = fold_indices(program, selection);
    if (selected.extents.size() > program.extents.size()) throw Unfusable{kIrregular};
    const BitField& field = fields[selection] = find_bit_field(selected, buffers, decoding.table);
    const BitField& first = fields.begin()->second;
    if (field.buffer != first.buffer || field.position.terms != first.position.terms) throw Unfusable{kIrregular};
    if (field.values != first.values) throw Unfusable{"its fields are not all decoded alike"};
  }
  const BitField& first = fields.begin()->second;
  decoding.buffer = first.buffer;
  decoding.stored_dtype = buffers[first.buffer].dtype;
  decoding.bits = first.bits;
  decoding.origin = first.position.constant;
  const PatternFinder finder(program, fields);
  if (!finder.is_separable(coordinates[0])) throw Unfusable{kIrregular};
  for (int i = 0; i < length(coordinates); ++i)
    decoding.packings.at(i) = finder.packing_along(coordinates.at(i), decoding.origin);
  if (decoding.along(Coordinate::Matrix).period() > 1) throw Unfusable{kIrregular};
  // A flip of a NumPy view with a negative stride runs forwards, but from before the buffer's first element.
  if (decoding.origin < 0) throw Unfusable{"it is a view with a negative stride"};
  return first.values;
}

}  // namespace postlude::lowering
