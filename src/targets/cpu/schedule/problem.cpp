#include "targets/cpu/schedule/problem.hpp"

#include <array>
#include <bit>

#include "lowering/unify_digits.hpp"
#include "targets/cpu/schedule/groups.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;

constexpr std::array kSizes = {&Problem::rows, &Problem::groups,  &Problem::columns,
                               &Problem::k,    &Problem::batches, &Problem::a_row_bytes};

// An exponential or a trigonometric function does. That is ignored for operands narrower than float32, whose product
// eager execution rounds anyway.
bool has_magnifying_function(const Lowering& lowering) {
  using enum ir::Op;
  const auto magnifies = [&](ir::NodeId id) {
    const ir::Node& node = lowering.graph[id];
    return lowering.from_accumulator[id] && node.kind == ir::NodeKind::Pointwise &&
           contains(std::array{Exp, Exp2, Expm1, Sinh, Cosh, Sin, Cos, Tan}, node.op);
  };
  return ir::bytes_of(lowering.product.operand_dtype) >= 4 &&
         (lowering.subtracts_peak ||
          std::ranges::any_of(lowering.graph.canonical_order(lowering.graph.results()), magnifies));
}

void coarsen(int64_t& size) {
  size = round_up(std::abs(size), std::max<int64_t>(std::bit_floor<std::uint64_t>(std::abs(size)) / 2, 1));
}

}  // namespace

Problem::Problem(const Lowering& lowering, const ProductStage& stage, const Method& method, bool whole_panel,
                 const Processor& processor, Sizes& sizes)
    : method(method),
      processor(processor),
      operand_dtype(stage.operand_dtype),
      parts(stage.parts()),
      whole_groups(stage.whole.contains(kGroup)),
      whole_columns(stage.whole.contains(kColumn)),
      whole_panel(whole_panel || method.loop != Method::Loop::Packed),
      reduces_rows(reduced_axes(stage.program).contains(kRow)),
      groups_rows(stage.ends.has_value()),
      magnifies_errors(has_magnifying_function(lowering)) {
  sizes = {planned_rows(stage),
           stage.extent(kGroup),
           stage.extent(kColumn),
           planned_k(stage),
           stage.batch_count() * busy_groups(stage),
           (stage.a.gather && !stage.a.gather->is_along_k ? stage.k_extent : stage.a.address[kRow]) *
               ir::bytes_of(method.a_dtype)};
  const auto add_stream = [&](ir::BufferId buffer, const ir::Affine& address) {
    if (address[kRow] != 0 && address[kColumn] != 0)
      sizes.push_back(address[kRow] * ir::bytes_of(lowering.buffers[buffer].dtype));
  };
  const ir::Program& program = stage.program;
  for (ir::ValueId id = 0; id < program.value_count(); ++id) {
    const ir::Instruction& instruction = program[id];
    if (program.variance(id).contains(kRow) && program.variance(id).contains(kColumn)) ++elementwise;
    if (instruction.opcode == ir::Opcode::Load) add_stream(instruction.buffer, instruction.index);
    if (instruction.over.contains(kColumn)) ++row_reductions;
    if (instruction.over.contains(kRow)) ++column_reductions;
  }
  for (const ir::Store& store : program.stores) add_stream(store.buffer, store.address);
}

Problem Problem::at(std::span<const int64_t> values) const {
  Problem sized = *this;
  for (int i = 0; i < length(kSizes); ++i) sized.*kSizes[i] = values[i];
  sized.stream_row_bytes.assign(values.begin() + kSizes.size(), values.end());
  return sized;
}

Problem Problem::coarsened() const {
  Problem coarse = *this;
  for (int64_t* size : {&coarse.rows, &coarse.k, &coarse.batches, &coarse.a_row_bytes}) coarsen(*size);
  std::ranges::for_each(coarse.stream_row_bytes, coarsen);
  return coarse;
}

}  // namespace postlude::codegen::cpu
