#include "runtime/parameter_packer.hpp"

#include <cstring>

#include "runtime/cuda_driver.hpp"

namespace postlude::runtime {

using codegen::ParameterBlock;

Address::Address(const codegen::Plan& plan, ir::BufferId buffer, const Size& byte_offset, sizes::Evaluator& evaluator) {
  const auto in_workspace = plan.workspace_at.find(buffer);
  if (in_workspace == plan.workspace_at.end()) argument_ = buffer;
  offset_ = evaluator.add(argument_ ? byte_offset : in_workspace->second + byte_offset);
}

std::optional<SyncBuffer> SyncBuffer::of(const codegen::Plan& plan, const codegen::Launch& launch,
                                         sizes::Evaluator& evaluator) {
  if (!launch.sync_buffer) return std::nullopt;
  return SyncBuffer{{plan, *launch.sync_buffer, 0, evaluator},
                    evaluator.add(plan.buffers[*launch.sync_buffer].shape[0])};
}

ParameterPacker::ParameterPacker(const codegen::Plan& plan, const ParameterBlock& block, sizes::Evaluator& evaluator)
    : constants_(block.bytes()) {
  for (const ParameterBlock::Field& field : block.fields()) {
    if (!field.value.is_constant()) numbers_.push_back({field.position, field.bytes, evaluator.add(field.value)});
  }
  for (const ParameterBlock::ArgumentField& field : block.argument_fields())
    addresses_.emplace_back(field.position, Address(plan, field.buffer, field.byte_offset, evaluator));
  for (const ParameterBlock::TensorMapField& field : block.tensor_map_fields()) {
    const codegen::TensorMapArguments& map = field.arguments;
    tensor_maps_.push_back({field.position,
                            {plan, field.buffer, map.byte_offset, evaluator},
                            map.form,
                            evaluator.add(map.extents),
                            evaluator.add(map.strides),
                            evaluator.add(map.box)});
  }
}

void* ParameterPacker::pack(const CallValues& call) const {
  thread_local std::vector<Line> packed;
  packed.resize(std::max(packed.size(), constants_.size() / sizeof(Line) + 1));
  auto* const bytes = static_cast<std::byte*>(std::memcpy(packed.data(), constants_.data(), constants_.size()));
  for (const Number& number : numbers_) std::memcpy(bytes + number.position, &call.sizes[number.slot], number.bytes);
  for (const auto& [position, address] : addresses_) {
    const ir::KernelArgument value = address.in(call);
    std::memcpy(bytes + position, &value, sizeof value);
  }
  for (const TensorMap& map : tensor_maps_) {
    CudaDevice::TensorMapSizes sizes{};
    for (int dim = 0; dim < length(map.box); ++dim) {
      sizes.extents[dim] = call.sizes[map.extents[dim]];
      sizes.strides[dim] = call.sizes[map.strides[dim]];
      sizes.box[dim] = call.sizes[map.box[dim]];
    }
    CudaDevice::encode_tensor_map(bytes + map.position, map.form, sizes, map.address.in(call));
  }
  return bytes;
}

}  // namespace postlude::runtime
