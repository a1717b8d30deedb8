#pragma once

#include "frontend/language/functions.hpp"

namespace postlude::language {

/// `dropout`, `rand` and their kin. Each takes `seed` last, and without one draws from the call's.
std::vector<Function> random_functions();

}  // namespace postlude::language
