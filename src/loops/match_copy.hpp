#pragma once

#include "loops/nodes.hpp"

namespace postlude::loops {

/// A descriptor, and the box as it was before any clamping, which is what a tensor map is made from.
struct Match {
  Copy copy;
  Expression source_origin;
  Expression destination_origin;
  std::vector<Expression> box;     // each loop's extent
  std::vector<Expression> limits;  // how far each loop's conditions would let it run, were it longer
};

/// Recognises and normalises a nest of `program`. If it is not a copy, returns the reason.
std::variant<Match, std::string> match_copy(const Program& program, const Statement& nest);

}  // namespace postlude::loops
