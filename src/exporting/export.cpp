#include "exporting/export.hpp"

#include <fstream>
#include <iostream>

#include "exporting/scalable.hpp"
#include "postlude/error.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/system.hpp"

namespace postlude {
namespace exporting {
namespace {

namespace fs = std::filesystem;

bool is_letter(char letter) { return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z'); }

std::string entry_name(const fs::path& source) {
  std::string name = source.stem();
  std::ranges::replace_if(
      name, [](char letter) { return letter == '-' || letter == '.' || letter == ' '; }, '_');
  const auto is_plain = [](char letter) {
    return is_letter(letter) || letter == '_' || (letter >= '0' && letter <= '9');
  };
  if (name.empty() || !is_letter(name[0]) || !std::ranges::all_of(name, is_plain)) {
    throw ArgumentError(text_of("cannot name C functions after ", source.filename(),
                                ": start it with a letter, and use only ASCII letters, digits, '_' and '-'"));
  }
  return name;
}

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

fs::path source_path(fs::path path, bool gpu) {
  const std::vector<fs::path> suffixes =
      gpu ? std::vector<fs::path>{".cu"} : std::vector<fs::path>{".cpp", ".cc", ".cxx"};
  if (!path.has_filename() || path.native().find('\0') != std::string::npos)
    throw ArgumentError(text_of("cannot export to ", path, ", which is not the name of a file"));
  if (!path.has_extension()) path += suffixes[0];
  if (!contains(suffixes, path.extension())) {
    throw ArgumentError(text_of("cannot export to ", path, ": source for ", gpu ? "a GPU" : "the CPU", " ends in ",
                                suffixes[0].string(), gpu ? "" : "; for a GPU, give fuse the target sm80 or sm90"));
  }
  return path;
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

void require_replaceable(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(folder_of(path), error))
    throw ArgumentError(text_of("cannot export to ", path, ": there is no folder ", folder_of(path)));
  if (!fs::exists(fs::symlink_status(path, error))) return;
  if (!fs::is_regular_file(path, error) ||
      !runtime::read_file(path).value_or("").starts_with(backends::native::kExportMark))
    throw ArgumentError(text_of(path, " exists and is not an earlier export; remove it, or choose another name"));
}

// Both files are written in full before either takes its name.
void publish(const std::vector<std::pair<fs::path, std::string>>& files) {
  const runtime::TemporaryFolder staging(folder_of(files[0].first));
  for (const auto& [path, text] : files) {
    std::ofstream file(staging / path.filename().native(), std::ios::binary);
    if (!(file << text << std::flush)) throw TargetError(text_of("cannot write ", path));
  }
  for (const auto& [path, text] : files) {
    std::error_code error;
    fs::rename(staging / path.filename().native(), path, error);
    if (error) throw TargetError(text_of("cannot write ", path, ": ", error.message()));
  }
}

}  // namespace

backends::native::Interface make_interface(const detail::Exportable& exportable, const std::string& name,
                                           std::vector<Parameter> parameters, int64_t fewest_rows, int64_t most_rows) {
  const ir::Signature& signature = exportable.request.signature;
  parameters[ir::Signature::kA].identifier = "a";
  parameters[ir::Signature::kB].identifier = "b";
  // The user's own names could be keywords or macros, so they appear only in comments.
  for (ir::BufferId id = ir::Signature::argument(0); id < length(parameters); ++id) {
    if (exportable.absent.contains(id) || exportable.constants.contains(id)) continue;
    parameters[id].is_result = !signature.is_argument(id);
    parameters[id].identifier = parameters[id].is_result ? text_of("result_", id - signature.result(0))
                                                         : text_of("argument_", id - ir::Signature::argument(0));
  }
  return {name, std::move(parameters), signature.aliases, fewest_rows, most_rows};
}

Exported export_call(const detail::Exportable& exportable, const std::string& path, ExportFormat format,
                     int architecture) {
  if (exportable.request.options.target == Target::Reference)
    throw ArgumentError("the reference target has no code to export; use cpu, sm80 or sm90");
  if (!exportable.request.signature.has_plain_b())
    throw UnsupportedError("an export takes b as one matrix, not as a tuple or grouped");
  const bool native = format == ExportFormat::Native;
  if (native && architecture != 0)
    throw ArgumentError("architecture is for CUTLASS; a native export is for fuse's own target");
  if (!native) architecture = cutlass_architecture(exportable.request, architecture);
  const fs::path source = source_path(path, !native || is_for_gpu(exportable.request));
  const fs::path header = fs::path(source).replace_extension(".h");
  const std::string name = entry_name(source);
  require_replaceable(source);
  require_replaceable(header);
  const Files files = native ? export_native(exportable, name) : export_cutlass(exportable, name, architecture);
  publish({{source, files.source}, {header, files.header}});
  if (files.warning.empty()) return {source, {}};
  return {source,
          text_of(name, "_run takes only m = ", rows_of(exportable.request.signature), ", because ", files.warning)};
}

}  // namespace exporting

std::string Report::export_to(const std::string& path, ExportFormat format, int architecture) const {
  if (!exportable) throw ArgumentError("only a report that explain gave can be exported");
  const exporting::Exported exported = exporting::export_call(*exportable, path, format, architecture);
  if (!exported.warning.empty()) std::cerr << "postlude: " << exported.warning << "\n";
  return exported.source_path;
}

}  // namespace postlude
