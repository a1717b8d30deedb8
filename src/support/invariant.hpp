#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace postlude {

/// A broken invariant. No input should be able to cause one, so it is not a `postlude::Error`.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(std::string_view invariant)
      : std::logic_error("internal error in Postlude; expected that " + std::string(invariant)) {}
};

inline void expect(bool holds, std::string_view invariant) {
  if (!holds) throw InternalError(invariant);
}

}  // namespace postlude
