#include "codegen/copy_descriptor.hpp"

#include "loops/linear.hpp"
#include "loops/match_copy.hpp"
#include "loops/size_variables.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::codegen {
namespace {

using namespace loops;

std::string corner_name(int side) { return text_of("corner", side); }

Size stored_extent(const BoxCopy& copy, const lowering::ProductStage& stage, ir::Axis axis) {
  if (const auto found = copy.stored_extents.find(axis); found != copy.stored_extents.end()) return found->second;
  return axis == kAxisK ? stage.k_extent : stage.extent(axis);
}

// for i0, i1, ...: local[i] = memory[corner + i] if corner + i is inside else 0, or the other way about under an `if`.
Program copy_program(const BoxCopy& copy, const lowering::ProductStage& stage, DType dtype, SizeVariables& sizes) {
  std::vector<Parameter> parameters = {{"memory", dtype, literal(0)}, {"local", copy.local_dtype, literal(0)}};
  Expression in_memory = sizes(copy.address.constant);
  Expression in_box = literal(0);
  Expression inside = literal(1);
  for (int side = 0; side < length(copy.box); ++side) {
    const auto& [axis, size] = copy.box[side];
    const Expression index = variable(text_of("i", side));
    const Expression position = variable(corner_name(side)) + index;
    parameters.push_back({corner_name(side), DType::Int64});
    in_memory = in_memory + position * sizes(copy.address[axis]);
    in_box = in_box * sizes(size) + index;
    inside = arithmetic(ir::Op::And, inside, arithmetic(ir::Op::Lt, position, sizes(stored_extent(copy, stage, axis))));
  }
  Statement nest =
      copy.stores
          ? make_statement({StatementKind::Store, "memory", {in_memory, load("local", in_box)}})
          : make_statement(
                {StatementKind::Store, "local", {in_box, choose(inside, load("memory", in_memory), literal(0))}});
  if (copy.stores) nest = make_statement({StatementKind::If, {}, {inside}, {nest}});
  for (int side = length(copy.box) - 1; side >= 0; --side) {
    nest = make_statement({StatementKind::For, text_of("i", side), {literal(0), sizes(copy.box[side].size)}, {nest}});
  }
  return make_program(
      {"copy", sizes.with_parameters(parameters), make_statement({StatementKind::Pragma, "copy", {}, {nest}})});
}

}  // namespace

BoxCopy operand_copy(const lowering::Operand& operand, std::vector<BoxCopy::Side> box, DType local_dtype) {
  return {operand.buffer, operand.address + ir::Affine::of(kAxisK, operand.k_stride),
          std::move(box), local_dtype,
          false,          operand.stored_extents};
}

bool CopyDescriptor::rows_start_on(int64_t bytes) const {
  const auto fits = [&](const Dimension& dimension) {
    return dimension.extent == 1 || dimension.stride * element_bytes() % bytes == 0;
  };
  return is_dense(0) && alignment % bytes == 0 && std::all_of(dimensions.begin() + 1, dimensions.end(), fits);
}

CopyDescriptor describe_copy(const BoxCopy& copy, const lowering::ProductStage& stage,
                             const std::vector<ir::Buffer>& buffers) {
  const ir::Buffer& buffer = buffers[copy.buffer];
  BoxCopy whole = copy;
  for (const ir::Axis axis : copy.address.axes()) {
    if (std::ranges::count(copy.box, axis, &BoxCopy::Side::axis) == 0) whole.box.insert(whole.box.begin(), {axis, 1});
  }

  SizeVariables sizes;
  const Program program = copy_program(whole, stage, buffer.dtype, sizes);
  const std::variant<Match, std::string> found = match_copy(program, program->body->body[0]);
  expect(std::holds_alternative<Match>(found), "the copy pass matches every copy");
  const auto& match = std::get<Match>(found);

  std::vector<std::string> corners;
  corners.reserve(whole.box.size());
  for (int side = 0; side < length(whole.box); ++side) corners.push_back(corner_name(side));
  const auto at_first_corner = [&](const Expression& expression) {
    return sizes.size_of(linearise(expression, corners).value().constant).value();
  };
  const Region& memory = copy.stores ? match.copy.destination : match.copy.source;
  const Size offset = at_first_corner(copy.stores ? match.destination_origin : match.source_origin);
  CopyDescriptor descriptor{copy.buffer,
                            memory.dtype,
                            offset,
                            alignment_of(offset * ir::bytes_of(memory.dtype), buffer.alignment),
                            match.copy.source.dtype != match.copy.destination.dtype,
                            copy.stores,
                            {}};
  for (int side = length(whole.box) - 1; side >= 0; --side) {
    descriptor.dimensions.push_back({whole.box[side].axis, at_first_corner(match.limits[side]),
                                     sizes.size_of(memory.strides[side]).value(),
                                     sizes.size_of(match.box[side]).value()});
  }
  return descriptor;
}

}  // namespace postlude::codegen
