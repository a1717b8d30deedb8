#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "runtime/executable.hpp"

namespace postlude::runtime {

struct alignas(codegen::ParameterBlock::kAlignment) Line {
  std::byte bytes[codegen::ParameterBlock::kAlignment];
};

/// A plan, less the source text that only compiling needs.
class PlanExecutable : public Executable {
 protected:
  void keep(codegen::Plan plan) {
    plan_ = std::move(plan);
    for (codegen::Launch& launch : plan_.launches) {
      launch.source = launch.library_source = std::string();
      launch.source.shrink_to_fit();
      launch.library_source.shrink_to_fit();
      constants_.push_back(launch.parameters.bytes());
    }
  }

  const codegen::Plan& plan() const { return plan_; }

  ir::KernelArgument in_workspace(ir::BufferId id, void* workspace) const {
    return reinterpret_cast<ir::KernelArgument>(workspace) + plan_.workspace_at.at(id);
  }

  /// The result lasts until this thread's next call.
  void* pack(int index, std::span<const ir::KernelArgument> arguments, void* workspace) const {
    thread_local std::vector<Line> packed;
    const std::vector<std::byte>& constants = constants_[index];
    packed.resize(std::max(packed.size(), constants.size() / sizeof(Line) + 1));
    auto* const bytes = static_cast<std::byte*>(std::memcpy(packed.data(), constants.data(), constants.size()));
    const auto argument_of = [&](ir::BufferId id) {
      return id < length(arguments) ? arguments[id] : in_workspace(id, workspace);
    };
    const codegen::ParameterBlock& block = plan_.launches[index].parameters;
    for (const codegen::ParameterBlock::ArgumentField& field : block.argument_fields()) {
      const ir::KernelArgument value = argument_of(field.buffer) + field.byte_offset;
      std::memcpy(bytes + field.position, &value, sizeof value);
    }
    for (const codegen::ParameterBlock::TensorMapField& field : block.tensor_map_fields()) {
      CudaDevice::encode_tensor_map(bytes + field.position, field.descriptor, argument_of(field.descriptor.buffer));
    }
    return bytes;
  }

 private:
  codegen::Plan plan_;
  std::vector<std::vector<std::byte>> constants_;
};

}  // namespace postlude::runtime
