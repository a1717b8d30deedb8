#pragma once

#include "ir/graph.hpp"

namespace postlude::exporting {

/// Where the first input's M rows lie in a value: along `dim`, each `inner` steps after the one before.
struct RowPlace {
  int dim;
  int64_t inner = 1;

  bool operator==(const RowPlace&) const = default;
};

/// Thrown, and caught, within exporting: the function holds only at the M that it was traced for.
struct FixedRows {
  std::string reason;
};

using RowPlaces = std::vector<std::optional<RowPlace>>;

/// Follows the first input's rows through the nodes that the results need, forwards and backwards. It goes by structure
/// and never by extent, so M may equal N. Throws FixedRows if rows meet other than in a reduction.
RowPlaces find_row_places(const ir::Graph& graph);

}  // namespace postlude::exporting
