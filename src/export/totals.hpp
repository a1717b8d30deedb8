#pragma once

#include "ir/graph.hpp"

namespace postlude::exporting {

/// What is kept of a reduction across rows from one chunk to the next. The last value is the reduction itself.
using Total = std::vector<ir::NodeId>;

std::vector<DType> total_dtypes(const ir::Node& reduction, DType terms);

/// The reduction over no rows at all, if it has a value.
std::optional<ir::Scalar> empty_total(const ir::Node& reduction);

/// Adds a chunk's `terms` to `old`, which is the total of `terms_before` others: a 0-d int64. Where that is zero, `old`
/// may hold any bits.
Total extend_total(ir::Graph& graph, const ir::Node& reduction, const Total& old, ir::NodeId terms_before,
                   ir::NodeId terms);

}  // namespace postlude::exporting
