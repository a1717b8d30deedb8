#include "export/native/listing.hpp"

#include "export/formulas.hpp"

namespace postlude::exporting::native {
namespace {

using codegen::ParameterBlock;

class Lister {
 public:
  Lister(const codegen::Plan& plan, Kernels& kernels) : plan_(plan), kernels_(kernels) {}

  std::string run() {
    for (const codegen::Launch& launch : plan_.launches) {
      const std::string kernel = kernels_.add(launch);
      code_.open("");
      code_.line("$::Parameters p;", kernel);
      for (const ParameterBlock::Field& field : launch.parameters.fields()) set(launch.parameters, field);
      if (launch.sync_buffer) {
        const std::string words = formulas_(plan_.buffers[*launch.sync_buffer].shape[0]);
        code_.line("call.launcher.fill_with_ones($, $);", argument(*launch.sync_buffer, 0), words);
      }
      if (kernels_.on_gpu()) {
        code_.line("call.launcher.launch($::postlude, p, $, $);", kernel,
                   formulas_(Sizes{launch.blocks, launch.cluster_blocks, launch.threads, launch.local_bytes}),
                   launch.blocks_wait ? "true" : "false");
      } else {
        if (launch.has_prologue)
          code_.line("call.launcher.launch($::run, nullptr, p, 1, $, kPrologueTask);", kernel,
                     formulas_(launch.local_bytes));
        code_.line("call.launcher.launch($::run, $, p, $);", kernel, kernels_.add_mainloop(launch),
                   formulas_(Sizes{launch.blocks, launch.local_bytes}));
      }
      code_.close();
    }
    return formulas_.definitions() + code_.text();
  }

 private:
  std::string argument(ir::BufferId buffer, const Size& offset) {
    if (plan_.workspace_at.contains(buffer))
      return "call.workspace + " + formulas_(plan_.workspace_at.at(buffer) + offset);
    return fill_in("call.arguments[$] + $", buffer, formulas_(offset));
  }

  void set(const ParameterBlock& block, const ParameterBlock::Field& field) {
    for (const ParameterBlock::ArgumentField& given : block.argument_fields()) {
      if (given.position == field.position)
        return code_.line("fill_in(p.$, $);", field.name, argument(given.buffer, given.byte_offset));
    }
    for (const ParameterBlock::TensorMapField& given : block.tensor_map_fields()) {
      if (given.position == field.position) return encode(field.name, given.buffer, given.arguments);
    }
    code_.line("p.$ = $;", field.name, formulas_(field.value));
  }

  void encode(const std::string& name, ir::BufferId buffer, const codegen::TensorMapArguments& map) {
    const std::string address = argument(buffer, map.byte_offset);
    const std::string sizes = join(std::array{&map.extents, &map.strides, &map.box}, ", ",
                                   [&](const Sizes* list) { return fill_in("{$}", formulas_(*list)); });
    code_.line("call.launcher.encode(&p.$, $, {$, $, $, $, $});", name, address, map.form.type, map.form.rank,
               map.form.swizzle, map.form.promotion, sizes);
  }

  const codegen::Plan& plan_;
  Kernels& kernels_;
  Code code_;
  Formulas formulas_{true};
};

}  // namespace

std::string list_launches(const codegen::Plan& plan, Kernels& kernels) { return Lister(plan, kernels).run(); }

}  // namespace postlude::exporting::native
