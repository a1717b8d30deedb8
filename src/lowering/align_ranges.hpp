#pragma once

#include "lowering/column_ranges.hpp"

namespace postlude::lowering {

/// The same ranges, over axes that let one tile shape serve them all: they get the same rows, batches and number of
/// parts and, if any has groups of columns, groups of the same width. So beside a rotated Q, whose parts are the halves
/// of each head, a plain V is cut into heads and halves too. Empty if that cannot be done.
std::optional<Ranges> align_ranges(Ranges ranges);

}  // namespace postlude::lowering
