#pragma once

#include <iomanip>

#include "support/text.hpp"

namespace postlude::cli {

inline std::string fixed(double number, int decimals, int width = 0) {
  return text_of(std::fixed, std::setprecision(decimals), std::setw(width), number);
}

inline std::string scientific(double number) { return text_of(std::scientific, std::setprecision(1), number); }

}  // namespace postlude::cli
