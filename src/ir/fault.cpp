#include "ir/fault.hpp"

#include <array>

#include "support/text.hpp"

namespace postlude::ir {

std::string_view name_of(Fault fault) {
  constexpr std::array kNames = {"nothing is wrong",
                                 "an index or label is out of bounds",
                                 "an integer is divided by zero",
                                 "an integer is raised to a negative power",
                                 "a probability is not between 0 and 1",
                                 "a standard deviation is negative"};
  return kNames.at(static_cast<std::size_t>(fault));
}

std::string describe(Fault fault, std::int64_t index) {
  return fault == Fault::Index ? text_of("index or label ", index, " is out of bounds") : text_of(name_of(fault));
}

void throw_fault(Fault fault, std::int64_t index) {
  if (fault == Fault::Index) throw BadIndexError(describe(fault, index));
  throw DataError(describe(fault, index));
}

}  // namespace postlude::ir
