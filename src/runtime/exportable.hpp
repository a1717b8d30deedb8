#pragma once

#include "runtime/compilation.hpp"

namespace postlude::detail {

/// What a report keeps, so that its call can be exported.
struct Exportable {
  runtime::Request request;
  /// Traces the same function over other sizes for the signature's buffers, in the current scope of guards. It may
  /// throw an `Error`.
  std::function<ir::Graph(const std::vector<ir::Buffer>& buffers)> retrace;
  std::set<ir::BufferId> absent{};                       // arguments that were given as `missing`
  std::map<ir::BufferId, const std::byte*> constants{};  // arrays that the function made itself, on the host
};

}  // namespace postlude::detail
