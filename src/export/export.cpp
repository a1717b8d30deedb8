#include "export/export.hpp"

#include <iostream>

#include "export/destination.hpp"
#include "export/formats.hpp"
#include "postlude/error.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/symbolic_call.hpp"
#include "support/text.hpp"

namespace postlude {
namespace exporting {
namespace {

bool is_for_gpu(const runtime::Request& request) {
  const Target target = request.options.target;
  return target == Target::Auto ? request.device.kind == Device::Kind::Cuda : target != Target::Cpu;
}

int cutlass_architecture(const runtime::Request& request, int asked) {
  if (contains(std::array{80, 90, 100}, asked)) return asked;
  if (asked != 0) throw ArgumentError(text_of("architecture must be 80, 90 or 100, not ", asked));
  if (!is_for_gpu(request))
    throw ArgumentError("CUTLASS is for GPUs: give the export an architecture, or fuse the target sm80 or sm90");
  if (request.options.target != Target::Auto) return request.options.target == Target::Sm90 ? 90 : 80;
  const int own = runtime::CudaDevice::get(request.device.index).gpu().architecture;
  return own == 90 || own == 100 ? own : 80;
}

}  // namespace

Exported export_call(detail::Exportable exportable, const std::string& path, ExportFormat format, int architecture) {
  if (exportable.request.options.target == Target::Reference)
    throw ArgumentError("the reference target has no code to export; use cpu, sm80 or sm90");
  exportable.request = runtime::with_sizes(exportable.request, sizes::Substitution::of_examples());
  const bool native = format == ExportFormat::Native;
  if (native && architecture != 0)
    throw ArgumentError("architecture is for CUTLASS; a native export is for fuse's own target");
  if (!native) architecture = cutlass_architecture(exportable.request, architecture);
  const Destination destination = destination_for(path, !native || is_for_gpu(exportable.request));
  const std::string& name = destination.name;
  const Files files = native ? export_native(exportable, name) : export_cutlass(exportable, name, architecture);
  publish(destination, files.source, files.header);
  return {destination.source, files.warning};
}

}  // namespace exporting

std::string Report::export_to(const std::string& path, ExportFormat format, int architecture) const {
  if (!exportable) throw ArgumentError("only a report that explain gave can be exported");
  const exporting::Exported exported = exporting::export_call(*exportable, path, format, architecture);
  if (!exported.warning.empty()) std::cerr << "postlude: " << exported.warning << "\n";
  return exported.source_path;
}

}  // namespace postlude
