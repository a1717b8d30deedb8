#pragma once

#include "runtime/compilation.hpp"

namespace postlude::detail {

/// What a report keeps, so that its call can be exported.
struct Exportable {
  runtime::Request request;
  /// Traces the same function over other shapes for the signature's buffers. It may throw an `Error`.
  std::function<ir::Graph(const std::vector<ir::Buffer>& buffers)> retrace;
  std::set<ir::BufferId> absent{};                       // arguments that were given as `missing`
  std::map<ir::BufferId, const std::byte*> constants{};  // arrays that the function made itself, on the host
  /// Names a use of M that no graph shows, such as a branch, or gives nothing. It takes the buffers at two values of M.
  std::function<std::string(std::vector<ir::Buffer> few, std::vector<ir::Buffer> many)> find_hidden_use{};
};

}  // namespace postlude::detail
