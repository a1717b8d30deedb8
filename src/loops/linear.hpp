#pragma once

#include "loops/nodes.hpp"

namespace postlude::loops {

/// `constant` plus a multiple of each of some variables. None of its expressions mentions those variables.
struct Linear {
  std::vector<Expression> coefficients;
  Expression constant;
};

bool mentions(const Expression& expression, const std::vector<std::string>& variables);

/// Empty if an integer expression is not affine in `variables`.
std::optional<Linear> linearise(const Expression& expression, const std::vector<std::string>& variables);

/// The value of an integer expression whose variables cancel out.
std::optional<int64_t> constant_after_cancelling(const Expression& expression);

}  // namespace postlude::loops
