#include "lowering/form_product_stage.hpp"

#include "lowering/axes.hpp"
#include "lowering/top_k.hpp"
#include "lowering/unify_digits.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Past these extents, an axis fills a tile's rows or columns well enough that length no longer decides the choice.
constexpr int kEnoughRows = 128;
constexpr int kEnoughColumns = 16;

// What `strides`, one for each of the product's dimensions, make of a row-major `position` in the accumulator.
Affine restrided(const Product& product, const Sizes& strides, const Affine& position) {
  const Sizes dense = contiguous_strides(product.shape);
  const auto offset_of = [&](const Size& flat) {
    Size offset = 0;
    for (int dim = 0; dim < length(dense); ++dim) offset += flat / dense[dim] % product.shape[dim] * strides[dim];
    return offset;
  };
  Affine address{offset_of(position.constant)};
  for (const auto& [axis, step] : position.terms) address = address + Affine::of(axis, offset_of(step));
  return address;
}

Affine address_in_a(const Product& product, const Affine& read) {
  return restrided(product, product.a.strides, read) + Affine{product.a.offset};
}

// The matrix that holds a read's columns. No read strays from one into the next.
const Product::Panel& panel_of(const Product& product, const Affine& read) {
  return product.panel_at(read.constant % product.column_count());
}

Affine address_in_b(const Product& product, const Affine& read) {
  const Product::Panel& panel = panel_of(product, read);
  return restrided(product, panel.matrix.strides, read + Affine{-panel.first_column}) + Affine{panel.matrix.offset};
}

// The row of `a` that a read is in. It is left at zero unless the rows are padded or gathered, so that it keeps no
// other axes apart.
Affine row_of(const Lowering& lowering, const Affine& read) {
  const Product& product = lowering.product;
  Sizes strides(product.shape.size());
  strides.end()[-2] = product.a.stored_lines ? 1 : 0;
  if (product.a.gather && !product.a.gather->is_along_k) {
    Sizes rows = lowering.graph[lowering.graph[lowering.accumulator.value()].operands[0]].shape;
    rows.back() = 1;
    strides = contiguous_strides(rows);
    for (int dim = 0; dim < length(rows); ++dim) strides[dim] = rows[dim] == 1 ? 0 : strides[dim];
  }
  return restrided(product, strides, read);
}

// The group of K that a read is in, or zero if the product has none.
Affine k_group_of(const Product& product, const Affine& read) {
  Sizes strides(product.shape.size());
  strides[0] = product.k_ends ? 1 : 0;
  return restrided(product, strides, read);
}

// `line` is the product's row or column at a point of the stage. A mainloop counts padding along one of its own axes.
void pad(Operand& operand, const Product::Matrix& matrix, const ProductStage& stage, Axis axis, const Affine& line) {
  if (matrix.stored_k) operand.stored_extents[kAxisK] = *matrix.stored_k;
  if (!matrix.stored_lines) return;
  if (line != Affine::of(axis) || (axis == kColumn && stage.parts() > 1)) throw PaddingMisfit{};
  if (*matrix.stored_lines < stage.extent(axis)) operand.stored_extents[axis] = *matrix.stored_lines;
}

// The rows must be a's own, whole and in order, since a tile finds its group by its place among them.
void group_rows(const Lowering& lowering, ProductStage& stage, const std::vector<Affine>& reads) {
  const Product& product = lowering.product;
  const auto in_first_row = [&](const Affine& read) { return read.constant < product.column_count(); };
  if (stage.extent(kRow) != product.shape[0] || stage.batch_rank() > 0 || !std::ranges::all_of(reads, in_first_row))
    throw Unfusable{"the rows of a grouped product are sliced or regrouped"};
  if (reduced_axes(stage.program).contains(kRow))
    throw Unfusable{"a reduction runs across the rows of a grouped product"};
  stage.ends = product.ends;
  const Size groups = lowering.buffers[*stage.ends].shape[0];
  const Affine group = Affine::of(stage.program.add_axis(groups), groups > 1 ? 1 : 0);
  const Affine row = Affine::of(kRow, stage.extent(kRow) > 1 ? 1 : 0);
  for (int part = 0; part < stage.parts(); ++part)
    stage.b[part].address = stage.b[part].address + group * panel_of(product, reads[part]).matrix.group_stride;
  std::set<BufferId> own_groups;
  for (const auto& [node, buffer] : lowering.row_groups) {
    if (lowering.graph[node].operands[0] == lowering.graph[*lowering.accumulator].operands[2])
      own_groups.insert(buffer);
  }
  stage.program = stage.program.transformed(stage.program.extents, [&](Instruction& instruction) {
    if (instruction.opcode == Opcode::Load && own_groups.contains(instruction.buffer) && instruction.operands.empty() &&
        instruction.index == row)
      instruction = {.opcode = Opcode::Iota, .type = DType::Int64, .index = group};
  });
}

// Removes the candidate with the highest score, the innermost among equals, and returns it.
template <class Score>
std::optional<Axis> take_best(std::vector<Axis>& candidates, Score score) {
  if (candidates.empty()) return std::nullopt;
  Sizes scores(candidates.size());
  std::ranges::transform(candidates, scores.begin(), score);
  const auto highest = [](std::span<const int64_t> values) {
    return Shape{std::ranges::max_element(values) - values.begin()};
  };
  const auto best =
      candidates.begin() + (scores.size() > 1 ? sizes::GuardScope::choose(scores, highest)[0].value() : 0);
  const Axis axis = *best;
  candidates.erase(best);
  return axis;
}

// The stage's number for each axis. Any axis along which b is constant can serve as the rows; what is left over is
// walked as a batch, so that every address stays affine.
std::map<Axis, Axis> assign_roles(const Program& program, const Axes& along_b, const Size& column_count,
                                  const Axes& whole) {
  const Affine position = accumulator_reads(program).at(0);
  const Axes reduced = reduced_axes(program);
  std::vector<Axis> rows;
  std::vector<Axis> columns;
  for (const auto& [axis, step] : position.terms) {
    if (step < column_count) {
      columns.push_back(axis);
    } else if (!along_b.contains(axis)) {
      rows.push_back(axis);
    }
  }
  const auto as_rows = [&](Axis axis) {
    return 2 * min(program.extents[axis], kEnoughRows) + (reduced.contains(axis) ? 1 : 0);
  };
  const auto as_columns = [&](Axis axis) {
    return (whole.contains(axis) ? kEnoughColumns : 0) + min(program.extents[axis], kEnoughColumns);
  };
  std::map<Axis, Axis> roles;
  if (const auto axis = take_best(rows, as_rows)) roles[*axis] = kRow;
  if (const auto axis = take_best(columns, as_columns)) roles[*axis] = kColumn;
  if (const auto axis = take_best(columns, as_columns)) roles[*axis] = kGroup;
  Axis next_batch = kFirstBatch;
  for (const Axis axis : position.axes()) {
    if (!roles.contains(axis)) roles[axis] = next_batch++;
  }
  return roles;
}

// Where one addend's operands are, at the first of a point's reads.
struct Addresses {
  Affine a;
  Affine b;
};

Addresses addresses_of(const Product& product, const std::vector<Affine>& reads) {
  const Addresses first{address_in_a(product, reads.at(0)), address_in_b(product, reads.at(0))};
  for (const Affine& read : reads) {
    if (address_in_a(product, read) != first.a) throw Unfusable{"one element needs several rows of the accumulator"};
    if (address_in_b(product, read).terms != first.b.terms ||
        panel_of(product, read).matrix.k_stride != panel_of(product, reads[0]).matrix.k_stride)
      throw Unfusable{"one element needs matrices of b that have different strides"};
  }
  return first;
}

Addend operands_of(const Product& product, const Addresses& addresses, const std::vector<Affine>& reads) {
  const auto operand = [](const Product::Matrix& matrix, const Affine& address) {
    return Operand{matrix.buffer, address, matrix.k_stride, {}, matrix.decoding, matrix.gather};
  };
  Addend found{product.k_extent, operand(product.a, addresses.a), {}};
  for (const Affine& read : reads) {
    found.b.push_back(operand(panel_of(product, read).matrix, addresses.b));
    found.b.back().address.constant = address_in_b(product, read).constant;
  }
  return found;
}

// An addend, with those of a point's reads that are of its accumulator.
struct AddendReads {
  const Product* addend;
  int accumulator;  // counting only those that the point reads
  std::vector<Affine> reads{};
};

// A tile has the same parts in each of its accumulators.
std::vector<AddendReads> reads_by_addend(const Product& product, const std::vector<Affine>& reads) {
  std::vector<AddendReads> found;
  const auto add = [&](const Product& addend) {
    const int member = addend.panels[0].accumulator;
    const bool is_next = !found.empty() && found.back().addend->panels[0].accumulator != member;
    AddendReads own{&addend, (found.empty() ? 0 : found.back().accumulator) + (is_next ? 1 : 0)};
    std::ranges::copy_if(reads, std::back_inserter(own.reads),
                         [&](const Affine& read) { return panel_of(product, read).accumulator == member; });
    if (own.reads.empty()) return;
    if (!found.empty() && own.reads.size() != found[0].reads.size())
      throw Unfusable{"one element needs more columns of one product than of another"};
    found.push_back(std::move(own));
  };
  add(product);
  std::ranges::for_each(product.addends, add);
  return found;
}

ProductStage form(const Lowering& lowering, Program program, const Size& column_count) {
  const Product& product = lowering.product;
  std::vector<Affine> reads = accumulator_reads(program);
  std::ranges::sort(reads);
  std::ranges::stable_sort(reads, {}, [&](const Affine& read) { return panel_of(product, read).accumulator; });
  if (length(reads) > kMaxParts) {
    throw Unfusable{text_of("one element needs ", reads.size(),
                            " elements of the accumulator, and a tile pairs up at most ", kMaxParts)};
  }
  Affine row = row_of(lowering, reads.at(0));
  Affine k_group = k_group_of(product, reads.at(0));
  for (const Affine& read : reads) {
    if (row_of(lowering, read) != row || k_group_of(product, read) != k_group)
      throw Unfusable{"one element needs several rows of the accumulator"};
  }
  const std::vector<AddendReads> addends = reads_by_addend(product, reads);
  std::vector<Addresses> addresses;
  addresses.reserve(addends.size());
  for (const AddendReads& each : addends) addresses.push_back(addresses_of(*each.addend, each.reads));

  Affine column{reads[0].constant % column_count};
  Size last_column = reads.back().constant % column_count;
  for (const auto& [axis, step] : reads[0].terms) {
    if (step >= column_count) continue;
    column.terms[axis] = step;
    last_column += step * (program.extents[axis] - 1);
  }
  std::vector<Affine*> positions = {&row, &column, &k_group};
  for (Addresses& each : addresses) positions.insert(positions.end(), {&each.a, &each.b});
  program = merge_axes(std::move(program), positions);
  Axes along_b = k_group.axes();
  for (const Addresses& each : addresses) along_b = std::move(along_b) | each.b.axes();

  Axes whole;
  for (ValueId id = 0; id < program.value_count(); ++id) whole = std::move(whole) | program[id].over;
  const std::map<Axis, Axis> roles = assign_roles(program, along_b, column_count, whole);
  const auto in_role = [&](Axis axis) { return Affine::of(roles.at(axis)); };
  Sizes extents(kFirstBatch, 1);
  for (const auto& [axis, role] : roles) {
    extents.resize(std::max(length(extents), role + 1));
    extents[role] = program.extents[axis];
  }

  for (Addresses& each : addresses) each = {each.a.substitute(in_role), each.b.substitute(in_role)};
  const Addend own = operands_of(*addends[0].addend, addresses[0], addends[0].reads);
  ProductStage stage{{}, product.operand_dtype, own.k_extent, own.a, own.b, {}};
  for (int i = 1; i < length(addends); ++i) {
    stage.addends.push_back(operands_of(*addends[i].addend, addresses[i], addends[i].reads));
    stage.addends.back().accumulator = addends[i].accumulator;
  }
  if (product.a.gather) stage.a.gathered_row = row.substitute(in_role);
  if (product.k_ends) stage.k_groups = {*product.k_ends, product.shape[0], k_group.substitute(in_role)};
  for (const Affine& read : reads)
    stage.panels.insert(static_cast<int>(&panel_of(product, read) - product.panels.data()));
  stage.first_column = column.constant;
  stage.last_column = last_column;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::PartialTopK) continue;
    for (const Axis axis : program[id].over) stage.whole.insert(roles.at(axis));
  }
  stage.program = program.substituted(extents, in_role).transformed(extents, [&](Instruction& instruction) {
    if (instruction.opcode != Opcode::Accumulator) return;
    // A tile is padded along all three of its axes, even those of extent 1.
    const auto part = std::ranges::find(reads, instruction.index.constant, &Affine::constant) - reads.begin();
    instruction.index.constant = part;
    for (auto& term : instruction.index.terms) term.second = 1;
    for (const Axis axis : kTileAxes) instruction.index.terms[axis] = 1;
  });
  for (Store& store : stage.program.stores) {
    for (const Axis axis : kTileAxes) {
      if (extents[axis] == 1) store.over.insert(axis);
    }
  }
  require_lists_along_columns(stage.program);
  pad(stage.a, product.a, stage, kRow, row.substitute(in_role));
  for (Operand& part : stage.b) pad(part, product.panels[0].matrix, stage, kColumn, column.substitute(in_role));
  if (product.ends) group_rows(lowering, stage, reads);
  return stage;
}

}  // namespace

ProductStage form_product_stage(const Lowering& lowering, const std::vector<Program>& pieces, const TileLimits& limits,
                                const Size& span) {
  const Size column_count = lowering.product.column_count();
  const auto attempt = [&](bool unroll_narrow_groups) {
    ProductStage stage = form(lowering, unify_digits(pieces, column_count, unroll_narrow_groups), column_count);
    if (!(stage.whole - Axes{kGroup, kColumn}).empty()) {
      throw Unfusable{"a reduction across rows or batches is used again, and no tile holds them all"};
    }
    const bool may_exchange = !find_opcode(stage.program, Opcode::TopK) && !stage.ends && stage.extent(kGroup) == 1 &&
                              stage.batch_rank() <= limits.exchanged_batch_rank;
    const Size most = std::min(span, std::max(limits.widest_span, may_exchange ? limits.exchanged_span : 0));
    if (const Size needed = held_span(stage, limits.column_unit); needed > most) {
      throw Unfusable{text_of("a reduction over ", needed.example(),
                              " columns is used again, and a kernel holds at most ", most.example())};
    }
    return stage;
  };
  try {
    return attempt(true);
  } catch (const Unfusable&) {
    return attempt(false);
  }
}

}  // namespace postlude::lowering
