#include "targets/cuda/schedule/loop_vectors.hpp"

#include "lowering/axes.hpp"
#include "lowering/indexer.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kMostLanes = 8;
constexpr int kLeastTerms = 512;
constexpr int kLongestProgram = 64;

// A thread that reduces takes several vectors if its program is short, and each piece of the line fills a warp.
constexpr int kShortProgram = 12;
constexpr int kLeastPiece = 32;

bool always_divides(int64_t divisor, const Size& x) {
  const Size rest = x % divisor;
  return rest.is_constant() && rest == 0;
}

// The same at this size, which leaves a guard.
bool divides_here(int64_t divisor, const Size& x) { return x % divisor == 0; }

using Divides = bool (*)(int64_t, const Size&);

// Whether every point's address, but for its constant, is a multiple of `count` elements from an aligned start.
bool is_aligned(const Buffer& buffer, const Affine& address, int count, Divides divides = always_divides) {
  return buffer.alignment % (count * bytes_of(buffer.dtype)) == 0 &&
         std::ranges::all_of(address.terms, [&](const auto& term) { return divides(count, term.second); });
}

bool always_divides(int64_t divisor, const Program& program, ValueId offset) {
  return std::ranges::all_of(steps_of(program, offset),
                             [&](const Size& step) { return always_divides(divisor, step); });
}

bool is_aligned(const Buffer& buffer, const Program& program, const Instruction& load, int count,
                Divides divides = always_divides) {
  return is_aligned(buffer, load.index, count, divides) &&
         (load.operands.empty() || always_divides(count, program, load.operands[0]));
}

// Whether the stores of a vector's lanes have one condition and one offset, which keeps the vector aligned.
bool lanes_move_together(const Program& program, int lanes) {
  const Store& first = program.stores[0];
  const auto follows = [&](const Store& store) { return store.offset == first.offset && store.when == first.when; };
  return std::ranges::all_of(program.stores, follows) && always_divides(lanes, program, first.offset.value());
}

// How many values there is a copy of for each lane along an axis.
int count_along(const Program& program, Axis axis) {
  int count = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) count += program.variance(id).contains(axis) ? 1 : 0;
  return count;
}

int lanes_for(const Buffer& buffer) { return std::min(kMostLanes, kFullAlignment / bytes_of(buffer.dtype)); }

// Has each step along an axis do the work of `count`.
Program unroll_inner(Program program, Axis axis, int count) {
  program.extents[axis] /= count;
  const bool is_whole = program.extents[axis].is_constant() && program.extents[axis] == 1;
  const Axis lane = program.add_axis(count);
  return unroll_axis(replace_axis(program, axis, Affine::of(axis, is_whole ? 0 : count) + Affine::of(lane)), lane);
}

void sort_stores(Program& program) {
  std::ranges::sort(program.stores, std::less{}, [](const Store& store) { return store.address.constant.example(); });
}

// Writes out the innermost `lanes` points, which may span several short axes.
std::optional<Program> unroll_lanes(Program program, int rank, int lanes) {
  for (int done = 1; done < lanes; --rank) {
    const Axis axis = rank - 1;
    if (rank == 0 || !program.stores[0].address[axis].is_constant() || program.stores[0].address[axis] != done)
      return std::nullopt;
    const Size extent = program.extents[axis];
    const int wanted = lanes / done;
    const int count = always_divides(wanted, extent) ? wanted
                      : extent.is_constant()         ? static_cast<int>(std::min<int64_t>(extent.value(), wanted + 1))
                                                     : 0;
    if (count == 0 || wanted % count != 0) return std::nullopt;
    program = unroll_inner(std::move(program), axis, count);
    done *= count;
  }
  sort_stores(program);
  return program;
}

// The widest aligned vector that holds a load, and all of whose elements the program reads.
VectorLoad vector_of(const Program& program, const Buffer& buffer, ValueId id, Divides divides) {
  const Instruction& load = program[id];
  for (int count = kFullAlignment / bytes_of(buffer.dtype); count > 1; count /= 2) {
    const Affine first{load.index.constant - (load.index.constant % count + count) % count, load.index.terms};
    int found = 0;
    for (ValueId other = 0; other < program.value_count(); ++other) {
      const Instruction& near = program[other];
      const Affine distance = near.index + first * -1;
      found += near.opcode == Opcode::Load && near.buffer == load.buffer && near.operands == load.operands &&
               distance.is_constant() && distance.constant.is_constant() && distance.constant >= 0 &&
               distance.constant < count;
    }
    if (found == count && is_aligned(buffer, program, load, count, divides)) return {first, count};
  }
  return {load.index, 1};
}

VectorLoop with_loads(const Lowering& lowering, LoopStage stage, int lanes, Divides divides = always_divides) {
  VectorLoop loop{std::move(stage), lanes, {}};
  const Program& program = loop.stage.program;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& load = program[id];
    if (load.opcode == Opcode::Load && !lowering.buffers[load.buffer].by_value && load.index.constant.is_constant())
      loop.loads[id] = vector_of(program, lowering.buffers[load.buffer], id, divides);
  }
  return loop;
}

// Has each point do the same place in each piece of its line, so that they share the work of finding each term's row.
Program with_pieces(Program program, Axis axis, int pieces) {
  const Size piece = program.extents[axis] / pieces;
  program.extents[axis] = piece;
  const Axis which = program.add_axis(pieces);
  program = unroll_axis(replace_axis(program, axis, Affine::of(axis) + Affine::of(which, piece)), which);
  sort_stores(program);
  return program;
}

}  // namespace

std::optional<VectorLoop> vectorise_points(const Lowering& lowering, const LoopStage& stage) {
  const Store& store = stage.program.stores.at(0);
  const Buffer& destination = lowering.buffers[store.buffer];
  const Axis inner = stage.rank - 1;
  int lanes = lanes_for(destination);
  // A long line that whole vectors do not divide, such as a vocabulary, may still be divided by shorter ones.
  if (const Size& line = stage.program.extents[inner]; line.is_constant() && line >= kLeastTerms) {
    while (lanes > 2 && line % lanes != 0) lanes /= 2;
  }
  const int per_lane = count_along(stage.program, inner);
  if (per_lane > kLongestProgram || !always_divides(lanes, store.address.constant)) return std::nullopt;
  std::optional<Program> unrolled = unroll_lanes(stage.program, stage.rank, lanes);
  if (!unrolled || unrolled->stores[0].over.empty() || !is_aligned(destination, unrolled->stores[0].address, lanes))
    return std::nullopt;
  if (store.offset && !lanes_move_together(*unrolled, lanes)) return std::nullopt;
  const Size line = unrolled->extents[inner];
  const bool reduces = length(stage.program.extents) > stage.rank;
  if (reduces && per_lane <= kShortProgram && line.is_constant()) {
    // With one term for each point, only more pieces give a thread more loads to overlap.
    int pieces = stage.most_terms() == 1 ? 4 : 2;
    while (pieces > 1 && (line % pieces != 0 || line < pieces * kLeastPiece)) pieces /= 2;
    if (pieces > 1) unrolled = with_pieces(*unrolled, inner, pieces);
  }
  return with_loads(lowering, {*unrolled, length(unrolled->stores[0].over)}, lanes);
}

std::optional<VectorLoop> vectorise_terms(const Lowering& lowering, const LoopStage& stage) {
  for (ValueId id = 0; id < stage.program.value_count(); ++id) {
    if (stage.program[id].opcode != Opcode::Load) continue;
    const Buffer& buffer = lowering.buffers[stage.program[id].buffer];
    const int lanes = lanes_for(buffer);
    for (const auto& [axis, stride] : stage.program[id].index.terms) {
      const Size& extent = stage.program.extents[axis];
      Instruction first = stage.program[id];
      first.index.terms.erase(axis);
      if (axis < stage.rank || !stride.is_constant() || stride != 1 || !extent.is_constant() || extent < kLeastTerms ||
          extent % lanes != 0 || count_along(stage.program, axis) > kLongestProgram ||
          !is_aligned(buffer, stage.program, first, lanes))
        continue;
      return with_loads(lowering, {unroll_inner(stage.program, axis, lanes), stage.rank}, 1);
    }
  }
  return std::nullopt;
}

VectorLoop vectorise_rows(const Lowering& lowering, const LoopStage& stage) {
  Program program = stage.program;
  const int axes = length(program.extents);
  // With no axis along its rows, each "row" is one vector.
  for (Axis axis = std::max(0, std::min(stage.rank, axes - 1)); axis < axes; ++axis) {
    if (is_dense_along(program, axis) && divides_here(kMostLanes, program.extents[axis]) &&
        count_along(program, axis) <= kLongestProgram)
      program = unroll_inner(std::move(program), axis, kMostLanes);
  }
  return with_loads(lowering, {program, stage.rank}, 1, divides_here);
}

bool is_dense_along(const Program& program, Axis axis) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Size stride = program[id].index[axis];
    if (program[id].opcode == Opcode::Load && stride.is_constant() && stride == 1) return true;
  }
  return false;
}

int stores_in_vector(const Lowering& lowering, const Program& program, int first) {
  const Store& store = program.stores[first];
  const Buffer& buffer = lowering.buffers[store.buffer];
  const int lanes = lanes_for(buffer);
  if (first + lanes > length(program.stores)) return 1;
  for (int lane = 1; lane < lanes; ++lane) {
    const Store& next = program.stores[first + lane];
    if (next.buffer != store.buffer || next.over != store.over || next.address != store.address + Affine{lane})
      return 1;
  }
  return is_aligned(buffer, store.address, lanes, divides_here) && divides_here(lanes, store.address.constant) ? lanes
                                                                                                               : 1;
}

}  // namespace postlude::codegen::cuda
