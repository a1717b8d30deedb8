#pragma once

// The gradient of a node's operand, from `g`, which is the gradient of the node.

#include "transforms/autodiff/differentiate.hpp"

namespace postlude::transforms {

/// For an elementwise operation, a layout, a reduction or a gather of single elements.
ir::Expr pull_back(const ir::Expr& node, int position, const ir::Expr& g, const Conventions& conventions);

/// Which terms of a maximum or a minimum share its gradient.
ir::Expr winners_of(const ir::Expr& extreme);

ir::Expr gradient_of_a(const ir::Expr& product, const ir::Expr& g, const Conventions& conventions);
/// For a plain product. `matrix` is one of `matrices_of` its b, and `g` has only that one's columns.
ir::Expr gradient_of_b(const ir::Expr& a, const ir::Expr& matrix, const ir::Expr& g, const Conventions& conventions);

/// The matrices that lie side by side as b, without the batch dimensions that were added only to match a's rank.
std::vector<ir::Expr> matrices_of(const ir::Expr& b);

/// `x` in the dtype that the backward products take, for a product of such `operands`.
ir::Expr for_multiplying(const ir::Expr& x, DType operands);

bool is_stored_by_columns(ir::Expr matrix, const Conventions& conventions);

}  // namespace postlude::transforms
