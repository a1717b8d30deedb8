#pragma once

#include "export/scalable.hpp"

namespace postlude::exporting {

using native::Interface;

/// The C interface of a call at any M that its reductions allow, up to `most_rows`.
Interface scalable_interface(const detail::Exportable& exportable, const std::string& name, const Scalable& scalable,
                             int64_t most_rows);

/// The C interface of a call at the example's M alone.
Interface fixed_interface(const detail::Exportable& exportable, const std::string& name);

}  // namespace postlude::exporting
