#pragma once

#include "frontend/language/datum.hpp"

namespace postlude::language {

/// A number as Python writes it, with no sign. An integer too large for 64 bits becomes a float.
std::optional<Datum> number_in(std::string_view token);

}  // namespace postlude::language
