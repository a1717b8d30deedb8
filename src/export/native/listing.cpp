#include "export/native/listing.hpp"

#include "targets/cuda/tensor_map.hpp"

namespace postlude::exporting::native {
namespace {

using codegen::ParameterBlock;

class Lister {
 public:
  Lister(const codegen::Plan& plan, const std::vector<Binding>& bindings, Kernels& kernels)
      : plan_(plan), bindings_(bindings), kernels_(kernels) {}

  Listing run() {
    for (const codegen::Launch& launch : plan_.launches) {
      const std::string kernel = kernels_.add(launch);
      code_.open("");
      code_.line("$::Parameters p;", kernel);
      for (const ParameterBlock::Field& field : launch.parameters.fields()) set(launch.parameters, field);
      if (launch.sync_buffer) {
        const std::string address = word(*launch.sync_buffer, 0);
        code_.line("chunk.launcher.fill_with_ones($, $);", address,
                   placeholders(Shape{plan_.buffers[*launch.sync_buffer].shape[0]}));
      }
      if (kernels_.on_gpu()) {
        launch_on_gpu(launch, kernel);
      } else {
        code_.line("chunk.launcher.launch($::run, $, p, $);", kernel, kernels_.add_mainloop(launch),
                   placeholders(std::array{launch.blocks, launch.local_bytes}));
      }
      code_.close();
    }
    return {code_.text(), numbers_, plan_.workspace_bytes};
  }

 private:
  // No statement may call this twice among one call's arguments, whose order C++ leaves open.
  template <class Numbers>
  std::string placeholders(const Numbers& values) {
    numbers_.insert(numbers_.end(), values.begin(), values.end());
    return join(values, ", ", [](auto) { return "$"; });
  }

  std::string word(ir::BufferId buffer, int64_t offset) {
    if (buffer >= length(bindings_))
      return "chunk.workspace + " + placeholders(Shape{plan_.workspace_at.at(buffer) + offset});
    const Binding& binding = bindings_[buffer];
    const auto total = [&](std::string_view copy) {
      return fill_in("chunk.$_totals + $", copy, placeholders(Shape{binding.place + offset}));
    };
    switch (binding.kind) {
      case Binding::Kind::Rows: return "m";
      case Binding::Kind::FirstRow: return "chunk.first_row";
      case Binding::Kind::OldTotal: return total("old");
      case Binding::Kind::NewTotal: return total("new");
      case Binding::Kind::FinishedTotal: return total("finished");
      case Binding::Kind::Parameter: break;
    }
    return fill_in("chunk.words[$]$ + $", binding.place,
                   binding.row_bytes == 0 ? "" : text_of(" + chunk.first_row * ", binding.row_bytes),
                   placeholders(Shape{offset}));
  }

  void set(const ParameterBlock& block, const ParameterBlock::Field& field) {
    for (const ParameterBlock::ArgumentField& given : block.argument_fields()) {
      if (given.position == field.position)
        return code_.line("fill_in(p.$, $);", field.name, word(given.buffer, given.byte_offset));
    }
    for (const ParameterBlock::TensorMapField& given : block.tensor_map_fields()) {
      if (given.position == field.position) return encode(field.name, given.descriptor);
    }
    code_.line("p.$ = $;", field.name, placeholders(Shape{field.value}));
  }

  void encode(const std::string& name, const codegen::CopyDescriptor& descriptor) {
    const codegen::cuda::TensorMapArguments map = codegen::cuda::tensor_map_arguments(descriptor);
    const std::string address = word(descriptor.buffer, map.byte_offset);
    const std::string extents = placeholders(std::span(map.extents).first(map.rank));
    const std::string strides = placeholders(std::span(map.strides).first(map.rank));
    code_.line("chunk.launcher.encode(&p.$, $, {$, $, $, $, {$}, {$}, {$}});", name, address, map.type, map.rank,
               map.swizzle, map.promotion, extents, strides, placeholders(std::span(map.box).first(map.rank)));
  }

  void launch_on_gpu(const codegen::Launch& launch, const std::string& kernel) {
    code_.line("chunk.launcher.launch($::postlude, p, $, $);", kernel,
               placeholders(Shape{launch.blocks, launch.threads, launch.local_bytes}),
               launch.blocks_wait ? "true" : "false");
  }

  const codegen::Plan& plan_;
  const std::vector<Binding>& bindings_;
  Kernels& kernels_;
  Code code_;
  std::vector<int64_t> numbers_;
};

}  // namespace

Listing list_launches(const codegen::Plan& plan, const std::vector<Binding>& bindings, Kernels& kernels) {
  return Lister(plan, bindings, kernels).run();
}

}  // namespace postlude::exporting::native
