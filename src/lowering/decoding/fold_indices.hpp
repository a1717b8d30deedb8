#pragma once

#include "ir/program.hpp"

namespace postlude::lowering {

/// Works out the integer arithmetic that a program does on its own axes, as in `arange(K) // 8` or the check of such an
/// index, so that addresses are affine wherever they can be. Each `fixed` axis becomes its number. Other axes may be
/// split, and `others` are rewritten to match.
ir::Program fold_indices(const ir::Program& program, const std::map<ir::Axis, int64_t>& fixed,
                         const std::vector<ir::Affine*>& others = {});

}  // namespace postlude::lowering
