#include "transforms/graph_passes.hpp"

#include <array>

#include "ir/print.hpp"
#include "ir/rewriter.hpp"
#include "support/invariant.hpp"

namespace postlude::transforms {
namespace {

struct Pass {
  std::string_view name;
  ir::Graph (*run)(const ir::Graph&);
};

constexpr std::array kPasses = {
    Pass{"drop_detaches", drop_detaches},
    Pass{"simplify", simplify},
    Pass{"sink_top_k", sink_top_k},
    Pass{"sink_through_log_softmax", sink_through_log_softmax},
    Pass{"expand_softmax_sums", expand_softmax_sums},
    Pass{"shift_exp_sums", shift_exp_sums},
    Pass{"share_exp_sums", share_exp_sums},
    Pass{"shift_tanh", shift_tanh},
    Pass{"widen_centring_means", widen_centring_means},
    Pass{"merge_summed_products", merge_summed_products},
    Pass{"merge_sibling_products", merge_sibling_products},
    Pass{"canonicalise", canonicalise},
};

// Nodes check themselves as they are added; what is left to check is that a pass keeps the graph's contract.
void verify_results(const ir::Graph& before, const ir::Graph& after) {
  expect(before.results().size() == after.results().size(), "a pass keeps every result");
  for (int i = 0; i < length(before.results()); ++i) {
    const ir::Node& was = before[before.results()[i]];
    const ir::Node& is = after[after.results()[i]];
    expect(was.shape == is.shape && was.dtype == is.dtype, "a pass keeps each result's shape and dtype");
  }
}

}  // namespace

ir::Graph for_deriving(const ir::Graph& graph) {
  const ir::Graph in_one_pass =
      shift_exp_sums(expand_softmax_sums(sink_through_log_softmax(sink_top_k(simplify(graph)))));
  return merging_copy(in_one_pass);
}

ir::Graph optimise(const ir::Graph& graph, const Dump& dump) {
  if (dump) dump("trace", ir::to_text(graph));
  ir::Graph current = graph;
  for (const Pass& pass : kPasses) {
    current = pass.run(current);
    verify_results(graph, current);
    if (dump) dump(pass.name, ir::to_text(current));
  }
  return current;
}

}  // namespace postlude::transforms
