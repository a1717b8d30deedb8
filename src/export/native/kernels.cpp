#include "export/native/kernels.hpp"

#include "export/native/interface.hpp"

namespace postlude::exporting::native {
namespace {

// The runtime finds every kernel under one plain name, which would be defined many times here.
std::string without_c_linkage(std::string source) {
  constexpr std::string_view kLinkage = "extern \"C\" ";
  for (std::size_t at = source.find(kLinkage); at != std::string::npos; at = source.find(kLinkage, at))
    source.erase(at, kLinkage.size());
  return source;
}

}  // namespace

std::string Kernels::add(const codegen::Launch& launch) {
  const auto [entry, fresh] = names_.try_emplace(launch.source, text_of("kernel_", names_.size()));
  if (fresh) {
    code_.line("\n// $\nnamespace $ {", native::quoted(launch.description), entry->second);
    if (on_gpu())
      code_.line(machine_ == Machine::Sm90 ? "#ifdef __CUDA_ARCH_FEAT_SM90_ALL" : "#if __CUDA_ARCH__ >= 800");
    code_.append(without_c_linkage(launch.source));
    if (on_gpu()) add_stand_in(launch);
    code_.line("}  // namespace $", entry->second);
  }
  return entry->second + "::kernel";
}

std::string Kernels::add_mainloop(const codegen::Launch& launch) {
  if (launch.library_source.empty()) return "nullptr";
  const auto [entry, fresh] = names_.try_emplace(launch.library_source, text_of("mainloop_", names_.size()));
  if (fresh) code_.line("\nnamespace $ {\n$}", entry->second, without_c_linkage(launch.library_source));
  return fill_in("reinterpret_cast<void*>($::mainloop)", entry->second);
}

void Kernels::add_stand_in(const codegen::Launch& launch) {
  Code types;
  types.include("codegen/kernel/types.hpp");
  code_.line("#else  // for the host, and for other GPUs, where its bound of one thread makes every launch fail");
  code_.line("$namespace kernel {\n$", types.text(), launch.parameters.declaration());
  code_.line("__global__ void __launch_bounds__(1) postlude(const __grid_constant__ Parameters) {}\n}\n#endif");
}

}  // namespace postlude::exporting::native
