#pragma once

#include <span>

#include "codegen/tensor_map.hpp"

namespace postlude::codegen {

/// The one definition of a kernel's argument struct. Its declaration in the kernel and its packing on the host both
/// come from here. Each `add` returns the expression by which generated code reads the new field.
class ParameterBlock {
 public:
  struct Field {
    std::string name;
    std::size_t position;
    std::size_t bytes;
    Size value;  // unless each call fills it in
  };

  /// A field that each call fills in: the buffer's kernel argument, moved on by `byte_offset` if it is an address.
  struct ArgumentField {
    std::size_t position;
    ir::BufferId buffer;
    Size byte_offset;
  };

  /// A field that each call fills with a TMA descriptor.
  struct TensorMapField {
    std::size_t position;
    ir::BufferId buffer;
    TensorMapArguments arguments;
  };

  static constexpr std::size_t kTensorMapBytes = 128;
  static constexpr std::size_t kAlignment = 64;

  ParameterBlock() = default;
  /// A block that `outer` is going to `nest`. Generated code reads its fields as members of the expression `path`.
  ParameterBlock(ParameterBlock& outer, std::string path) : outer_(&outer), path_(std::move(path)) {}

  bool is_nested() const { return outer_ != nullptr; }
  /// Adds a block's fields as one member, which is an array if there are several blocks. They must be declared alike.
  void nest(const std::string& name, std::span<const ParameterBlock> blocks);

  std::string add_integer(const std::string& name, const Size& value);
  /// For a number that the plan knows to fit 32 bits.
  std::string add_count(const std::string& name, const Size& value);
  std::string add_argument(const std::string& name, const std::string& type, ir::BufferId buffer,
                           const Size& byte_offset = 0);
  std::string add_tensor_map(const std::string& name, const CopyDescriptor& descriptor);
  /// The same for a map that all nested blocks have alike under this name, and that the outer one holds just once.
  std::string add_shared_tensor_map(const std::string& name, const CopyDescriptor& descriptor);
  /// The address at which a failed check leaves its cause. It is zero unless whoever launches the kernel sets it.
  std::string fault_record();
  bool has_fault_record() const { return fault_record_position_.has_value(); }
  void set_fault_record(ir::KernelArgument address);

  /// Has the fields of each key take the memory of its value instead.
  void redirect(const std::map<ir::BufferId, ir::BufferId>& memories);

  std::string declaration() const;
  /// The struct, with the examples of its sizes already set.
  std::vector<std::byte> bytes() const;
  const std::vector<Field>& fields() const { return fields_; }
  const std::vector<ArgumentField>& argument_fields() const { return argument_fields_; }
  const std::vector<TensorMapField>& tensor_map_fields() const { return tensor_map_fields_; }

 private:
  /// Returns the field's position.
  std::size_t append(const std::string& name, const std::string& type, std::size_t size, const Size& value = 0);

  ParameterBlock* outer_ = nullptr;
  std::string path_ = "p";
  std::string members_;
  std::vector<Field> fields_;
  std::vector<std::byte> bytes_;
  std::size_t alignment_ = 8;
  std::vector<ArgumentField> argument_fields_;
  std::vector<TensorMapField> tensor_map_fields_;
  std::optional<std::size_t> fault_record_position_;
};

}  // namespace postlude::codegen
