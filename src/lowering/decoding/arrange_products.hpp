#pragma once

#include "ir/graph.hpp"
#include "ir/signature.hpp"

namespace postlude::lowering {

/// Mainloops decode b, from fields whose neighbours in a word are near each other in the matrix. This rewrites each
/// product that is one step from that. It transposes a product whose a is the weight. And where a word holds fields
/// from distant halves or quarters of K or N, it interleaves those, and permutes a or the result to match.
ir::Graph arrange_products(const ir::Graph& graph, const ir::Signature& signature);

}  // namespace postlude::lowering
