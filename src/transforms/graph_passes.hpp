#pragma once

#include <functional>
#include <string_view>

#include "ir/graph.hpp"

namespace postlude::transforms {

/// Hears each pass's name and the IR that it left, as text.
using Dump = std::function<void(std::string_view pass, const std::string& text)>;

/// Runs the passes below in order, and verifies the graph after each.
ir::Graph optimise(const ir::Graph& graph, const Dump& dump);

/// The graph that gradients and shards are derived in: simplified, with its marks for gradients, and merging.
ir::Graph for_deriving(const ir::Graph& graph);

/// Removes the marks that stop or redirect gradients, which mean nothing to a kernel. Later passes keep any they meet.
ir::Graph drop_detaches(const ir::Graph& graph);

/// Folds constants, merges common subexpressions and removes no-ops. Nothing empty is left but a result.
ir::Graph simplify(const ir::Graph& graph);

/// Moves maxima and gathers ahead of the subtractions in a log-softmax, so that cross-entropy never needs the whole
/// row and its normaliser at once. Needs a simplified graph.
ir::Graph sink_through_log_softmax(const ir::Graph& graph);

/// Takes the top-k of a long softmax or log-softmax from its logits, and normalises only those that are chosen. No tile
/// then needs a whole row. Needs a simplified graph.
ir::Graph sink_top_k(const ir::Graph& graph);

/// Writes a sum that is weighted by a softmax or by its logarithm, such as an entropy, a KL divergence or a loss with
/// soft labels, as shifted reductions of the logits, which take one pass. Needs a simplified graph.
ir::Graph expand_softmax_sums(const ir::Graph& graph);

/// Makes one reduction of sum(exp(x - amax(x))), where nothing else reads the exponentials. That is so in a log-softmax
/// that is written out, and in a softmax whose sums have been expanded. Needs a simplified graph.
ir::Graph shift_exp_sums(const ir::Graph& graph);

/// Takes a logsumexp from the shifted sum of the same terms, where there is one. Tiles then leave nothing more for it,
/// and it is rounded once. Needs a simplified graph with no gradient to come.
ir::Graph share_exp_sums(const ir::Graph& graph);

/// Writes 1 + tanh(x) as 2 sigmoid(2x), and 1 - tanh(x)^2 in terms of that. A sigmoid needs no care near zero, so it
/// takes half the instructions, and the sum keeps its negative tail. Needs a simplified graph.
ir::Graph shift_tanh(const ir::Graph& graph);

/// Sums in float64 a float32 mean that is subtracted from its own terms, as a layer norm's is. The subtraction cancels
/// any common offset and leaves the sum's rounding error behind. Needs a simplified graph with no detaches.
ir::Graph widen_centring_means(const ir::Graph& graph);

/// Makes one product of those that are added up, by concatenating their operands along K (see addends.hpp). A number
/// that scales one of them moves into its `a`. Needs a simplified graph with no detaches.
ir::Graph merge_summed_products(const ir::Graph& graph);

/// Makes one product of those that share their `a`, with their b's side by side, so that they can share a launch.
/// Leaves each product's b as a plain concatenation, if it is one behind views. Needs a simplified graph.
ir::Graph merge_sibling_products(const ir::Graph& graph);

/// Drops dead nodes, and numbers the rest in an order that depends on structure alone.
ir::Graph canonicalise(const ir::Graph& graph);

}  // namespace postlude::transforms
