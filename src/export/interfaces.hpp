#pragma once

#include "export/native/interface.hpp"
#include "export/row_traces.hpp"

namespace postlude::exporting {

native::Interface make_interface(const detail::Exportable& exportable, const std::string& name,
                                 const RowTraces& traces);

/// Says why an export takes only some values of M, or is empty.
std::string warning_for(const std::string& name, const RowTraces& traces);

}  // namespace postlude::exporting
