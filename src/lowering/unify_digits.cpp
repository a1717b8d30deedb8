#include "lowering/unify_digits.hpp"

#include "lowering/axes.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Unrolling multiplies the size of a program, and a thread's outputs with it.
constexpr int64_t kMaxUnrolledExtent = 8;
constexpr int64_t kMaxUnrolledCopies = 64;

// In the order of keys, which leaves no guard on which of two steps is the longer.
using SizeSet = std::set<Size, decltype([](const Size& x, const Size& y) { return std::is_lt(x <=> y); })>;

struct Digit {
  Size step;
  Size extent;

  auto operator<=>(const Digit&) const = default;
};

std::map<Axis, Digit> digits_of(const Program& program) {
  std::map<Axis, Digit> digits;
  for (const Affine& read : accumulator_reads(program)) {
    for (const auto& [axis, step] : read.terms) {
      const Digit digit{step, program.extents[axis]};
      if (digits.try_emplace(axis, digit).first->second != digit) {
        throw Unfusable{"one element needs the accumulator in two different layouts"};
      }
    }
  }
  return digits;
}

// A short axis that reads walk by different steps, as x and x.flip(-1) walk a pair, becomes parts.
Program without_short_disagreements(Program program) {
  std::map<Axis, SizeSet> steps;
  for (const Affine& read : accumulator_reads(program)) {
    for (const auto& [axis, step] : read.terms) steps[axis].insert(step);
  }
  Size copies = 1;
  for (const auto& [axis, taken] : steps) {
    if (taken.size() > 1 && program.extents[axis] <= kMaxParts &&
        (copies *= program.extents[axis]) <= kMaxUnrolledCopies)
      program = unroll_axis(program, axis);
  }
  return program;
}

Program walked_forwards(Program program) {
  for (const auto& [axis, digit] : digits_of(program)) {
    if (digit.step < 0) program = replace_axis(program, axis, Affine::of(axis, -1) + Affine{digit.extent - 1});
  }
  return program;
}

Program split_at(Program program, const Size& boundary) {
  for (const auto& [axis, digit] : digits_of(program)) {
    const Size inner = boundary / digit.step;
    if (boundary % digit.step != 0 || inner <= 1 || inner >= digit.extent || digit.extent % inner != 0) continue;
    const Axis outer = program.add_axis(digit.extent / inner);
    program.extents[axis] = inner;
    program = replace_axis(program, axis, Affine::of(outer, inner) + Affine::of(axis));
  }
  return program;
}

// In ascending order of step.
std::vector<Digit> digits_in_every_read(const std::vector<Program>& pieces) {
  std::map<Digit, int> uses;
  int read_count = 0;
  for (const Program& piece : pieces) {
    for (const Affine& read : accumulator_reads(piece)) {
      ++read_count;
      std::set<Digit> walked;
      for (const auto& [axis, step] : read.terms) walked.insert({step, piece.extents[axis]});
      for (const Digit& digit : walked) ++uses[digit];
    }
  }
  std::vector<Digit> shared;
  for (const auto& [digit, count] : uses) {
    if (count == read_count) shared.push_back(digit);
  }
  return shared;
}

bool starts_with_narrow_group(const std::vector<Digit>& shared, const std::vector<Program>& pieces,
                              const Size& column_count) {
  if (shared.size() < 2 || shared[0].extent > kMaxParts || shared[1].step >= column_count) return false;
  return std::ranges::any_of(pieces, [&](const Program& piece) {
    const Axes reduced = reduced_axes(piece);
    return std::ranges::any_of(digits_of(piece), [&](const auto& entry) {
      return entry.second == shared[0] && reduced.contains(entry.first);
    });
  });
}

// Two axes may be one only if nothing needs them apart, as the outer product of a row with itself would.
void require_distinct(const Program& piece, const std::map<Axis, Axis>& shared_axis) {
  const auto check = [&](const Axes& axes) {
    Axes seen;
    for (const Axis axis : axes) {
      if (!seen.insert(shared_axis.at(axis)).second)
        throw Unfusable{"one element needs a whole row or column of the accumulator"};
    }
  };
  for (ValueId id = 0; id < piece.value_count(); ++id) check(piece.variance(id) | piece[id].over);
  for (const Store& store : piece.stores) check(store.over);
}

Program over_shared_axes(Program piece, const std::vector<Digit>& shared, const Sizes& extents) {
  const std::map<Axis, Digit> digits = digits_of(piece);
  std::map<Axis, Axis> shared_axis;
  Size copies = 1;
  for (const Axis axis : axes_in(piece)) {
    const auto place = digits.contains(axis) ? std::ranges::find(shared, digits.at(axis)) : shared.end();
    if (place != shared.end()) {
      shared_axis[axis] = static_cast<Axis>(place - shared.begin());
      continue;
    }
    if (piece.extents[axis] > kMaxUnrolledExtent || (copies *= piece.extents[axis]) > kMaxUnrolledCopies) {
      throw Unfusable{digits.contains(axis) ? "one element needs too many different elements of the accumulator"
                                            : "the accumulator is broadcast along a new dimension"};
    }
    piece = unroll_axis(piece, axis);
  }
  require_distinct(piece, shared_axis);
  return piece.substituted(extents, [&](Axis axis) { return Affine::of(shared_axis.at(axis)); });
}

void append(Program& joined, const Program& piece) {
  std::vector<ValueId> translated;
  for (ValueId id = 0; id < piece.value_count(); ++id) {
    Instruction instruction = piece[id];
    for (ValueId& operand : instruction.operands) operand = translated[operand];
    translated.push_back(joined.add(std::move(instruction)));
  }
  for (Store store : piece.stores) {
    store.translate(translated);
    joined.stores.push_back(std::move(store));
  }
}

}  // namespace

std::vector<Affine> accumulator_reads(const Program& program) {
  std::vector<Affine> reads;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::Accumulator) reads.push_back(program[id].index);
  }
  return reads;
}

Axes reduced_axes(const Program& program) {
  Axes axes;
  for (ValueId id = 0; id < program.value_count(); ++id) axes = std::move(axes) | program[id].over;
  for (const Store& store : program.stores) axes = std::move(axes) | store.unfinished;
  return axes;
}

Program unify_digits(std::vector<Program> pieces, const Size& column_count, bool unroll_narrow_groups) {
  SizeSet boundaries;
  for (Program& piece : pieces) {
    piece = walked_forwards(without_short_disagreements(std::move(piece)));
    for (const auto& [axis, digit] : digits_of(piece)) boundaries.insert({digit.step, digit.step * digit.extent});
  }
  for (const Size& boundary : boundaries) {
    for (Program& piece : pieces) piece = split_at(std::move(piece), boundary);
  }
  std::vector<Digit> shared = digits_in_every_read(pieces);
  if (unroll_narrow_groups && starts_with_narrow_group(shared, pieces, column_count)) shared.erase(shared.begin());

  Program joined;
  for (const Digit& digit : shared) joined.add_axis(digit.extent);
  for (Program& piece : pieces) append(joined, over_shared_axes(std::move(piece), shared, joined.extents));
  return joined;
}

}  // namespace postlude::lowering
