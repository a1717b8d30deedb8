#pragma once

// The gradient of a node's operand, from `g`, which is the gradient of the node.

#include "transforms/autodiff/differentiate.hpp"

namespace postlude::transforms {

/// For an elementwise operation, a layout, a reduction, a gather or a scatter.
ir::Expr pull_back(const ir::Expr& node, int position, const ir::Expr& g, const Conventions& conventions);

/// Which terms of a maximum or a minimum share its gradient.
ir::Expr winners_of(const ir::Expr& extreme);

ir::Expr gradient_of_a(const ir::Expr& product, const ir::Expr& g, const Conventions& conventions);
/// `matrix` is one of `matrices_of` the product, and `g` has only that one's columns.
ir::Expr gradient_of_b(const ir::Expr& product, const ir::Expr& matrix, const ir::Expr& g,
                       const Conventions& conventions);

/// The matrices that lie side by side as a product's b, without any batch dimensions that only match a's rank.
std::vector<ir::Expr> matrices_of(const ir::Expr& product);

}  // namespace postlude::transforms
