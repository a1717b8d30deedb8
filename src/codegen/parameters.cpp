#include "codegen/parameters.hpp"

#include <cstring>
#include <limits>

#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::codegen {
namespace {

std::size_t padded(std::size_t size, std::size_t alignment) { return (size + alignment - 1) / alignment * alignment; }

}  // namespace

std::size_t ParameterBlock::append(const std::string& name, const std::string& type, std::size_t size,
                                   const Size& value) {
  const std::size_t alignment = std::min(size, kAlignment);
  const std::size_t position = padded(bytes_.size(), alignment);
  alignment_ = std::max(alignment_, alignment);
  bytes_.resize(position + size);
  const int64_t example = value.example();
  std::memcpy(&bytes_[position], &example, std::min(size, sizeof example));
  members_ += text_of("  ", type, " ", name, ";\n");
  fields_.push_back({name, position, size, value});
  return position;
}

std::string ParameterBlock::add_integer(const std::string& name, const Size& value) {
  append(name, "i64", sizeof(int64_t), value);
  return "p." + name;
}

std::string ParameterBlock::add_count(const std::string& name, const Size& value) {
  // The margin lets a kernel add a tile's size to any count.
  constexpr int64_t kLimit = std::numeric_limits<std::int32_t>::max() - (1 << 16);
  if (value > kLimit)
    throw UnsupportedError(text_of("the product's ", name, " would be ", value, ", past the GPU's limit of ", kLimit));
  append(name, "int", sizeof(std::int32_t), value);
  return "p." + name;
}

std::string ParameterBlock::add_argument(const std::string& name, const std::string& type, ir::BufferId buffer,
                                         const Size& byte_offset) {
  argument_fields_.push_back({append(name, type, sizeof(ir::KernelArgument)), buffer, byte_offset});
  return "p." + name;
}

std::string ParameterBlock::add_tensor_map(const std::string& name, const CopyDescriptor& descriptor) {
  tensor_map_fields_.push_back(
      {append(name, "TensorMap", kTensorMapBytes), descriptor.buffer, tensor_map_arguments(descriptor)});
  return "p." + name;
}

std::string ParameterBlock::fault_record() {
  if (!fault_record_position_) fault_record_position_ = append("fault_record", "i64", sizeof(int64_t));
  return "p.fault_record";
}

void ParameterBlock::set_fault_record(ir::KernelArgument address) {
  std::memcpy(&bytes_.at(fault_record_position_.value()), &address, sizeof address);
}

void ParameterBlock::redirect(const std::map<ir::BufferId, ir::BufferId>& memories) {
  const auto follow = [&](ir::BufferId& id) {
    if (const auto found = memories.find(id); found != memories.end()) id = found->second;
  };
  for (ArgumentField& field : argument_fields_) follow(field.buffer);
  for (TensorMapField& field : tensor_map_fields_) follow(field.buffer);
}

std::string ParameterBlock::declaration() const {
  return text_of("struct Parameters {\n", members_, "};\nstatic_assert(sizeof(Parameters) == ", bytes().size(), ");\n");
}

std::vector<std::byte> ParameterBlock::bytes() const {
  std::vector<std::byte> whole = bytes_;
  whole.resize(padded(whole.size(), alignment_));
  return whole;
}

}  // namespace postlude::codegen
