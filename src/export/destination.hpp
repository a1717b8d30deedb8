#pragma once

#include <filesystem>
#include <string>

namespace postlude::exporting {

/// Where an export goes, and what its C functions are therefore called.
struct Destination {
  std::filesystem::path source;
  std::filesystem::path header;
  std::string name;
};

/// Throws an ArgumentError unless `path` suits the target, and whatever it would replace is an earlier export.
Destination destination_for(const std::string& path, bool gpu);

/// Both files are written in full before either takes its name.
void publish(const Destination& destination, const std::string& source, const std::string& header);

}  // namespace postlude::exporting
