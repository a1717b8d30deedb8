#include "export/destination.hpp"

#include <fstream>

#include "export/native/interface.hpp"
#include "postlude/error.hpp"
#include "support/system.hpp"

namespace postlude::exporting {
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
  if (!fs::is_regular_file(path, error) || !read_file(path).value_or("").starts_with(native::kExportMark))
    throw ArgumentError(text_of(path, " exists and is not an earlier export; remove it, or choose another name"));
}

}  // namespace

Destination destination_for(const std::string& path, bool gpu) {
  const fs::path source = source_path(path, gpu);
  Destination destination{source, fs::path(source).replace_extension(".h"), entry_name(source)};
  require_replaceable(destination.source);
  require_replaceable(destination.header);
  return destination;
}

void publish(const Destination& destination, const std::string& source, const std::string& header) {
  const std::vector<std::pair<fs::path, std::string_view>> files = {{destination.source, source},
                                                                    {destination.header, header}};
  const TemporaryFolder staging(folder_of(destination.source));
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

}  // namespace postlude::exporting
