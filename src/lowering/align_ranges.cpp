#include "lowering/align_ranges.hpp"

#include "lowering/axes.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Calls `visit(a, b)` for the stage's own operands, and for each addend's.
template <class Stage, class Visit>
void for_each_addend(Stage& stage, Visit visit) {
  visit(stage.a, stage.b);
  for (auto& addend : stage.addends) visit(addend.a, addend.b);
}

// Partial results, and single gathers, are tied to the axes that they were made for.
bool may_change_axes(const ProductStage& stage) {
  const auto is_plain = [](const Store& store) { return store.unfinished.empty() && (!store.when || store.offset); };
  return std::ranges::all_of(stage.program.stores, is_plain) && stage.a.stored_extents.empty() &&
         stage.b[0].stored_extents.empty();
}

// Replaces some axes by expressions, over axes that have the new `extents`.
void substitute(ProductStage& stage, const Sizes& extents, const std::map<Axis, Affine>& replacements) {
  const auto replacement = [&](Axis axis) {
    return replacements.contains(axis) ? replacements.at(axis) : Affine::of(axis);
  };
  stage.program = stage.program.substituted(extents, replacement).transformed(extents, [](Instruction& instruction) {
    if (instruction.opcode != Opcode::Accumulator) return;
    for (auto& term : instruction.index.terms) term.second = 1;
  });
  for_each_addend(stage, [&](Operand& a, std::vector<Operand>& b) {
    a.address = a.address.substitute(replacement);
    for (Operand& part : b) part.address = part.address.substitute(replacement);
  });
}

Axes row_axes(const ProductStage& stage) {
  Axes axes = {kRow};
  for (int batch = 0; batch < stage.batch_rank(); ++batch) axes.insert(kFirstBatch + batch);
  return axes;
}

// A stage walks a batch of sequences as one long run of rows, unless something like a table of positions tells them
// apart. This takes such a run apart as the model's rows are.
void split_rows(ProductStage& stage, const ProductStage& model) {
  Sizes extents = model.program.extents;
  extents[kGroup] = stage.extent(kGroup), extents[kColumn] = stage.extent(kColumn);
  Affine row;
  Size count = 1;
  for (Axes left = row_axes(model); !left.empty();) {
    const auto next =
        std::ranges::find_if(left, [&](Axis axis) { return model.a.address[axis] == count * stage.a.address[kRow]; });
    if (next == left.end()) return;
    row = row + Affine::of(*next, count);
    count *= model.extent(*next);
    left.erase(next);
  }
  if (count == stage.extent(kRow)) substitute(stage, extents, {{kRow, row}});
}

bool align_rows(ProductStage& stage, const ProductStage& model) {
  if (stage.batch_rank() == 0 && model.batch_rank() > 0 && !stage.a.gather && may_change_axes(stage))
    split_rows(stage, model);
  // The ranges of a joint product may be of different members.
  const auto same_a = [](const auto& x, const auto& y) {
    return std::tie(x.a.buffer, x.a.address, x.a.k_stride, x.k_extent) ==
           std::tie(y.a.buffer, y.a.address, y.a.k_stride, y.k_extent);
  };
  return stage.batch_rank() == model.batch_rank() &&
         std::ranges::all_of(row_axes(model), [&](Axis axis) { return stage.extent(axis) == model.extent(axis); }) &&
         same_a(stage, model) && stage.a.gathered_row == model.a.gathered_row &&
         std::ranges::equal(stage.addends, model.addends, same_a);
}

// Turns the stage's axes from `first` on into its parts. They are the digits of a part's number, the lowest first.
void unroll_into_parts(ProductStage& stage, Axis first) {
  const Sizes extents = stage.program.extents;
  Program program = stage.program.transformed(extents, [&](Instruction& instruction) {
    Size parts = stage.parts();
    for (Axis axis = first; axis < length(extents) && instruction.opcode == Opcode::Accumulator; ++axis) {
      instruction.index.terms[axis] = parts;
      parts *= extents[axis];
    }
  });
  for (Axis axis = first; axis < length(extents); ++axis) {
    program = unroll_axis(program, axis);
    for_each_addend(stage, [&](Operand&, std::vector<Operand>& b) {
      std::vector<Operand> parts;
      for (int64_t step = 0; step < extents[axis].value(); ++step) {
        for (Operand part : b) {
          part.address.constant += part.address[axis] * step;
          part.address.terms.erase(axis);
          parts.push_back(std::move(part));
        }
      }
      b = std::move(parts);
    });
  }
  stage.program = program.transformed({extents.begin(), extents.begin() + first}, {});
}

// Decoded parts that alternate share their bytes, and one decoder can serve only ranges that all do so.
bool decodes_alternating_parts(const ProductStage& stage) {
  return stage.parts() > 1 && stage.b[0].decoding && stage.b[1].decoding == stage.b[0].decoding &&
         stage.b[1].address == stage.b[0].address + Affine{1};
}

// The new parts are cut from the stage's columns, and from its groups where those are too narrow.
bool align_columns(ProductStage& stage, const ProductStage& model) {
  const int copies = model.parts() / stage.parts();
  const Size columns = stage.extent(kColumn);
  const Size groups = stage.extent(kGroup);
  const bool needs_groups = model.extent(kGroup) > 1;
  const Size width = needs_groups ? model.extent(kColumn) : columns / copies;
  if (copies * stage.parts() != model.parts() || width == 0 || (groups > 1 && !needs_groups)) return false;
  if (copies == 1 && width == columns) return true;

  const Size inner = groups > 1 ? columns / width : min(copies, columns / width);
  if (inner == 0 || copies % inner != 0 || columns % (inner * width) != 0 || !may_change_axes(stage)) return false;
  const Size outer = copies / inner;
  const Size runs = columns / (inner * width);  // that become groups
  if (groups % outer != 0 || (runs > 1 && (groups > 1 || !stage.whole.empty()))) return false;

  Sizes extents = stage.program.extents;
  const Axis first_digit = length(extents);
  extents[kGroup] = groups / outer * runs, extents[kColumn] = width;
  const auto digit = [&](const Size& extent, const Size& step) {
    if (extent == 1) return Affine{};
    extents.push_back(extent);
    return Affine::of(length(extents) - 1, step);
  };
  const int alternating = decodes_alternating_parts(model) && stage.parts() == 1 && inner % 2 == 0 ? 2 : 1;
  Affine column = Affine::of(kColumn, alternating) + digit(alternating, 1);
  column = column + digit(inner / alternating, alternating * width);
  if (runs > 1) column = column + Affine::of(kGroup, inner * width);
  substitute(stage, extents, {{kColumn, column}, {kGroup, Affine::of(kGroup, outer) + digit(outer, 1)}});
  unroll_into_parts(stage, first_digit);
  return true;
}

// A tile may have more groups than a range with just one. TMA leaves the rest out only if its addresses have that axis.
// Any stride will do that stays within a decoded matrix, and is as aligned as the columns.
void give_groups_a_stride(ProductStage& stage) {
  const Size width = stage.extent(kColumn);
  for_each_addend(stage, [&](Operand&, std::vector<Operand>& b) {
    for (Operand& part : b) {
      const bool is_whole_matrix = part.decoding && part.decoding->extent(Coordinate::Line) == width;
      part.address.terms[kGroup] = part.decoding ? width / (is_whole_matrix ? 2 : 1) : width * part.address[kColumn];
      if (part.address[kGroup] == 0) part.address.terms.erase(kGroup);
    }
  });
  for (Store& store : stage.program.stores) {
    if (store.over.contains(kColumn)) store.address.terms[kGroup] = width;
  }
}

}  // namespace

std::optional<Ranges> align_ranges(Ranges ranges) {
  const ProductStage most_batches = *std::ranges::max_element(ranges, {}, &ProductStage::batch_rank);
  const ProductStage most_parts = *std::ranges::max_element(
      ranges, {}, [](const ProductStage& stage) { return std::pair(stage.parts(), stage.extent(kGroup) > 1); });
  for (ProductStage& stage : ranges) {
    if (!align_rows(stage, most_batches) || !align_columns(stage, most_parts)) return std::nullopt;
    if (stage.extent(kGroup) == 1 && most_parts.extent(kGroup) > 1) give_groups_a_stride(stage);
  }
  return ranges;
}

}  // namespace postlude::lowering
