#include "targets/cuda/schedule/loop_vectors.hpp"

#include "lowering/axes.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kMostLanes = 8;
constexpr int kLongestProgram = 64;

bool always_divides(int64_t divisor, const Size& x) {
  const Size rest = x % divisor;
  return rest.is_constant() && rest == 0;
}

// Whether every point's address, but for its constant, is a multiple of `count` elements from an aligned start.
bool is_aligned(const Buffer& buffer, const Affine& address, int count) {
  return buffer.alignment % (count * bytes_of(buffer.dtype)) == 0 &&
         std::ranges::all_of(address.terms, [&](const auto& term) { return always_divides(count, term.second); });
}

// Writes out the innermost `lanes` points, which may span several short axes.
std::optional<Program> unroll_lanes(Program program, int rank, int lanes) {
  for (int done = 1; done < lanes; --rank) {
    const Axis axis = rank - 1;
    if (rank == 0 || !program.stores[0].address[axis].is_constant() || program.stores[0].address[axis] != done)
      return std::nullopt;
    const Size extent = program.extents[axis];
    const int wanted = lanes / done;
    const int count = always_divides(wanted, extent) ? wanted : extent.is_constant() ? static_cast<int>(std::min<int64_t>(extent.value(), wanted + 1)) : 0;
    if (count == 0 || wanted % count != 0) return std::nullopt;
    program.extents[axis] = extent / count;
    const bool is_whole = program.extents[axis].is_constant() && program.extents[axis] == 1;
    const Axis lane = program.add_axis(count);
    program = unroll_axis(replace_axis(program, axis, Affine::of(axis, is_whole ? 0 : count) + Affine::of(lane)), lane);
    done *= count;
  }
  std::ranges::sort(program.stores, std::less{}, [&](const Store& store) { return store.address.constant.example(); });
  return program;
}

// The widest aligned vector that holds a load, and all of whose elements the program reads.
VectorLoad vector_of(const Program& program, const Buffer& buffer, ValueId id) {
  const Instruction& load = program[id];
  for (int count = kFullAlignment / bytes_of(buffer.dtype); count > 1; count /= 2) {
    if (!is_aligned(buffer, load.index, count)) continue;
    const Affine first{load.index.constant - (load.index.constant % count + count) % count, load.index.terms};
    int found = 0;
    for (ValueId other = 0; other < program.value_count(); ++other) {
      const Instruction& near = program[other];
      const Affine distance = near.index + first * -1;
      found += near.opcode == Opcode::Load && near.buffer == load.buffer && near.operands.empty() &&
               distance.is_constant() && distance.constant.is_constant() && distance.constant >= 0 &&
               distance.constant < count;
    }
    if (found == count) return {first, count};
  }
  return {load.index, 1};
}

}  // namespace

std::optional<VectorLoop> vectorise(const Lowering& lowering, const LoopStage& stage) {
  const Store& store = stage.program.stores.at(0);
  const Buffer& destination = lowering.buffers[store.buffer];
  const int lanes = std::min(kMostLanes, kFullAlignment / bytes_of(destination.dtype));
  if (stage.program.value_count() > kLongestProgram || !always_divides(lanes, store.address.constant)) return std::nullopt;
  const std::optional<Program> unrolled = unroll_lanes(stage.program, stage.rank, lanes);
  if (!unrolled || unrolled->stores[0].over.empty() || !is_aligned(destination, unrolled->stores[0].address, lanes))
    return std::nullopt;
  VectorLoop loop{{*unrolled, length(unrolled->stores[0].over)}, {}};
  const Program& program = loop.stage.program;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& load = program[id];
    if (load.opcode != Opcode::Load || lowering.buffers[load.buffer].by_value) continue;
    if (load.operands.empty() && load.index.constant.is_constant())
      loop.loads[id] = vector_of(program, lowering.buffers[load.buffer], id);
  }
  return loop;
}

}  // namespace postlude::codegen::cuda
