#pragma once

#include "runtime/exportable.hpp"

namespace postlude::exporting {

/// The text of an export.
struct Files {
  std::string source;
  std::string header;
  std::string warning;  // why it takes only some values of M; or else empty
};

Files export_native(const detail::Exportable& exportable, const std::string& name);
Files export_cutlass(const detail::Exportable& exportable, const std::string& name, int architecture);

}  // namespace postlude::exporting
