#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "postlude/error.hpp"

namespace postlude::ir {

/// A mistake in a call's data, which only a running kernel can find.
enum class Fault : std::uint8_t { None, Index, Divisor, Exponent, Probability, Deviation };

/// What is wrong, as a sentence that is the same for every value.
std::string_view name_of(Fault fault);

/// The same, with the offending `index` for a fault that has one.
std::string describe(Fault fault, std::int64_t index);

// These are classes of their own so that Python's can also derive from what the frameworks raise.
class DataError : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

class BadIndexError : public DataError {
 public:
  using DataError::DataError;
};

[[noreturn]] void throw_fault(Fault fault, std::int64_t index);

}  // namespace postlude::ir
