#pragma once

#include <vector>

#include "postlude/tensor.hpp"

namespace postlude::frontend {

/// While it lives, collects what the epilogues traced in this thread do with sizes where their graphs cannot show it.
class SizeUses {
 public:
  SizeUses();
  ~SizeUses();
  SizeUses(const SizeUses&) = delete;
  SizeUses& operator=(const SizeUses&) = delete;

  static void note_shape(const Shape& shape);
  static void note_operand(double number);

  std::vector<Shape> shapes;     // that C++ code asked for, and may have done anything with
  std::vector<double> operands;  // of text's arithmetic on numbers, other than sums and products

 private:
  SizeUses* outer_;
};

}  // namespace postlude::frontend
