#include "binding.hpp"
#include "export/export.hpp"
#include "postlude/error.hpp"

namespace postlude::binding {
namespace {

// `retrace` returns a graph, or the text of its error. `constants` are the addresses of the last few arguments.
std::pair<std::string, std::string> export_call(const runtime::Request& request, const nb::callable& retrace,
                                                const std::vector<ir::KernelArgument>& constants, const nb::bytes& path,
                                                ExportFormat format, int architecture) {
  detail::Exportable exportable{request, [&](std::vector<ir::Buffer> buffers) {
                                  const nb::gil_scoped_acquire acquired;
                                  const nb::object traced = retrace(std::move(buffers));
                                  if (nb::isinstance<nb::str>(traced)) throw Error(nb::cast<std::string>(traced));
                                  return nb::cast<ir::Graph>(traced);
                                }};
  ir::BufferId id = request.signature.result(0) - length(constants);
  for (const ir::KernelArgument address : constants) exportable.constants[id++] = ir::address_in(address);
  const std::string file(path.c_str(), path.size());
  const nb::gil_scoped_release released;
  const exporting::Exported exported = exporting::export_call(exportable, file, format, architecture);
  return {exported.source_path.substr(file.size()), exported.warning};
}

}  // namespace

void bind_exporting(nb::module_& module) {
  nb::enum_<ExportFormat>(module, "ExportFormat")
      .value("native", ExportFormat::Native)
      .value("cutlass", ExportFormat::Cutlass);
  module.def("export_call", &export_call);
}

}  // namespace postlude::binding
