#pragma once

#include "loops/nodes.hpp"
#include "sizes/arithmetic.hpp"

namespace postlude::loops {

/// Takes sizes through the copy pass: one that varies is a variable of the nest, and comes back within a formula.
class SizeVariables {
 public:
  Expression operator()(const Size& size);
  /// `others`, and then the variables that have been handed out.
  std::vector<Parameter> with_parameters(std::vector<Parameter> others) const;

  /// Empty unless the expression is integer arithmetic on those variables.
  std::optional<Size> size_of(const Expression& expression) const;

 private:
  std::map<std::string, Size> sizes_;
};

}  // namespace postlude::loops
