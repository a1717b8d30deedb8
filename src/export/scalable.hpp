#pragma once

#include <limits>

#include "export/native/interface.hpp"
#include "export/row_places.hpp"
#include "runtime/exportable.hpp"

namespace postlude::exporting {

using native::Linear;
using native::Parameter;

/// A call that was traced at one M, with what makes it a call at any other.
struct Scalable {
  runtime::Request request;
  int64_t m;  // of the example
  RowPlaces places;
  std::map<ir::NodeId, Linear> counts;  // the sizes and constants that grow with M
  std::vector<Parameter> parameters;    // one for each buffer of the signature
  std::vector<std::optional<RowPlace>> buffer_places;
  int64_t fewest_rows = 0;  // the range of M in which the function is known to do the same
  int64_t most_rows = std::numeric_limits<int64_t>::max();

  /// A node's shape where there are `rows` rows.
  Shape shape_of(ir::NodeId id, int64_t rows) const;
  /// `rows` of the rows of a tensor that has `all_rows`.
  ir::Buffer buffer_of(ir::BufferId id, int64_t rows, int64_t all_rows) const;
  /// The whole call at another M, with each count as a size.
  runtime::Request request_at(int64_t rows) const;
  /// Whether a node is a reduction across the rows.
  bool is_total(ir::NodeId id) const;
};

/// The example's M: the rows of its first input, or 1 if that is no matrix.
int64_t rows_of(const ir::Signature& signature);

/// The signature's buffers, at the example's M alone.
std::vector<Parameter> fixed_parameters(const ir::Signature& signature);

/// Throws FixedRows unless the function traces to the same graph, but for extents and counts, at other values of M.
Scalable make_scalable(const detail::Exportable& exportable);

}  // namespace postlude::exporting
