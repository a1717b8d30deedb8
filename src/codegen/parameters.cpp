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
  return path_ + "." + name;
}

std::string ParameterBlock::add_count(const std::string& name, const Size& value) {
  // The margin lets a kernel add a tile's size to any count.
  constexpr int64_t kLimit = std::numeric_limits<std::int32_t>::max() - (1 << 16);
  if (value > kLimit)
    throw UnsupportedError(text_of("the product's ", name, " would be ", value, ", past the GPU's limit of ", kLimit));
  append(name, "int", sizeof(std::int32_t), value);
  return path_ + "." + name;
}

std::string ParameterBlock::add_argument(const std::string& name, const std::string& type, ir::BufferId buffer,
                                         const Size& byte_offset) {
  argument_fields_.push_back({append(name, type, sizeof(ir::KernelArgument)), buffer, byte_offset});
  return path_ + "." + name;
}

std::string ParameterBlock::add_tensor_map(const std::string& name, const CopyDescriptor& descriptor) {
  tensor_map_fields_.push_back(
      {append(name, "TensorMap", kTensorMapBytes), descriptor.buffer, tensor_map_arguments(descriptor)});
  return path_ + "." + name;
}

std::string ParameterBlock::add_shared_tensor_map(const std::string& name, const CopyDescriptor& descriptor) {
  if (!is_nested()) return add_tensor_map(name, descriptor);
  return std::ranges::count(outer_->fields_, name, &Field::name) > 0 ? outer_->path_ + "." + name
                                                                     : outer_->add_tensor_map(name, descriptor);
}

void ParameterBlock::nest(const std::string& name, std::span<const ParameterBlock> blocks) {
  const auto subscript = [&](std::size_t index) { return blocks.size() > 1 ? text_of("[", index, "]") : ""; };
  alignment_ = std::max(alignment_, blocks[0].alignment_);
  members_ += text_of("  struct alignas(", blocks[0].alignment_, ") {\n", blocks[0].members_, "  } ", name,
                      subscript(blocks.size()), ";\n");
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const ParameterBlock& block = blocks[i];
    const std::size_t start = padded(bytes_.size(), block.alignment_);
    bytes_.resize(start);
    std::ranges::copy(block.bytes(), std::back_inserter(bytes_));
    for (const Field& field : block.fields_)
      fields_.push_back(
          {text_of(name, subscript(i), ".", field.name), start + field.position, field.bytes, field.value});
    for (const ArgumentField& field : block.argument_fields_) argument_fields_.emplace_back(field).position += start;
    for (const TensorMapField& field : block.tensor_map_fields_)
      tensor_map_fields_.emplace_back(field).position += start;
  }
}

std::string ParameterBlock::fault_record() {
  if (is_nested()) return outer_->fault_record();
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
