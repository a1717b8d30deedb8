#pragma once

#include "runtime/exportable.hpp"

namespace postlude::exporting {

/// The text of an export.
struct Files {
  std::string source;
  std::string header;
  std::string warning;  // why it takes only the example's M; or else empty
};

Files export_native(detail::Exportable exportable, const std::string& name);
Files export_cutlass(const detail::Exportable& exportable, const std::string& name, int architecture);

}  // namespace postlude::exporting
