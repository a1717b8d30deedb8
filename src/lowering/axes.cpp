#include "lowering/axes.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

bool walked_as_one(const Program& program, const std::vector<Affine*>& others, Axis outer, Axis inner) {
  const auto in_step = [&](const Affine& affine) { return affine[outer] == affine[inner] * program.extents[inner]; };
  const auto together = [&](const Axes& axes) { return axes.contains(outer) == axes.contains(inner); };
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!in_step(program[id].index) || !together(program[id].over)) return false;
  }
  const auto store_agrees = [&](const Store& store) {
    return in_step(store.address) && together(store.over) && together(store.unfinished);
  };
  return std::ranges::all_of(program.stores, store_agrees) &&
         std::ranges::all_of(others, [&](const Affine* affine) { return in_step(*affine); });
}

}  // namespace

Axes axes_in(const Program& program) {
  Axes axes;
  for (ValueId id = 0; id < program.value_count(); ++id)
    axes = std::move(axes) | program[id].index.axes() | program[id].over;
  for (const Store& store : program.stores) axes = std::move(axes) | store.over;
  return axes;
}

Program replace_axis(const Program& program, Axis axis, const Affine& replacement) {
  return program.substituted(program.extents,
                             [&](Axis other) { return other == axis ? replacement : Affine::of(other); });
}

Program unroll_axis(const Program& program, Axis axis) {
  const int64_t extent = program.extents[axis].value();
  const auto at_step = [&](Affine affine, int64_t step) {
    affine.constant += affine[axis] * step;
    affine.terms.erase(axis);
    return affine;
  };
  Program result;
  result.extents = program.extents;
  std::vector<std::vector<ValueId>> copies(extent, std::vector<ValueId>(program.value_count()));
  for (ValueId id = 0; id < program.value_count(); ++id) {
    for (int64_t step = 0; step < extent; ++step) {
      Instruction instruction = program[id];
      instruction.index = at_step(instruction.index, step);
      for (ValueId& operand : instruction.operands) operand = copies[step][operand];
      if (instruction.over.erase(axis) > 0) {
        if (instruction.is_list()) throw Unfusable{"a topk runs over several parts of the product"};
        const ValueId term = program[id].operands[0];
        ValueId& total = instruction.operands[0] = copies[0][term];
        for (int64_t other = 1; other < extent; ++other)
          total = result.apply(instruction.op, {total, copies[other][term]});
      }
      copies[step][id] = result.add(std::move(instruction));
    }
  }
  for (const Store& store : program.stores) {
    for (int64_t step = 0; step < (store.over.contains(axis) ? extent : 1); ++step) {
      Store& copy = result.stores.emplace_back(store);
      copy.address = at_step(store.address, step);
      copy.translate(copies[step]);
      copy.over.erase(axis);
      copy.unfinished.erase(axis);
    }
  }
  return result.transformed(result.extents, {});
}

Program merge_axes(Program program, const std::vector<Affine*>& others) {
  const Axes axes = axes_in(program);
  for (const Axis outer : axes) {
    for (const Axis inner : axes) {
      if (outer == inner || !walked_as_one(program, others, outer, inner)) continue;
      program.extents[inner] *= program.extents[outer];
      for (Affine* affine : others) affine->terms.erase(outer);
      return merge_axes(replace_axis(program, outer, {}), others);
    }
  }
  return program;
}

LoopStage as_loop_stage(const Program& program) {
  const Program merged = merge_axes(program);
  const Store& store = merged.stores.at(0);
  std::vector<Axis> order(store.over.begin(), store.over.end());
  std::ranges::stable_sort(order, std::greater{}, [&](Axis axis) { return abs(store.address[axis]); });
  // An axis that only the offset moves along jumps about in memory, so it goes outside all that have a stride.
  if (store.offset)
    std::stable_partition(order.begin(), order.end(), [&](Axis axis) { return !store.address.terms.contains(axis); });
  for (const Axis axis : axes_in(merged) - store.over) order.push_back(axis);
  Sizes extents;
  for (const Axis axis : order) extents.push_back(merged.extents[axis]);
  const auto renumbered = [&](Axis axis) {
    return Affine::of(static_cast<Axis>(std::ranges::find(order, axis) - order.begin()));
  };
  return {merged.substituted(extents, renumbered), length(store.over)};
}

LoopStage copy_stage(const Sizes& extents, DType dtype, BufferId source, const Affine& source_address,
                     BufferId destination, const Affine& destination_address) {
  Program program;
  program.stores = {
      {destination, destination_address, program.load(source, dtype, source_address), destination_address.axes()}};
  return as_loop_stage(
      program.substituted(extents, [&](Axis axis) { return extents[axis] > 1 ? Affine::of(axis) : Affine{}; }));
}

}  // namespace postlude::lowering
