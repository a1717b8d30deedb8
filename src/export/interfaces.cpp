#include "export/interfaces.hpp"

#include "export/totals.hpp"

namespace postlude::exporting {
namespace {

// The user's own names could be keywords or macros, so they appear only in comments.
std::string identifier_of(const runtime::Request& request, ir::BufferId id) {
  const int operands = request.epilogue.operand_count;
  if (id >= request.signature.input_count) return text_of("result_", id - request.signature.input_count);
  if (id >= operands) return text_of("argument_", id - operands);
  return id == 0 ? "a" : operands == 2 ? "b" : text_of("b_", id - 1);
}

Interface make_interface(const detail::Exportable& exportable, const std::string& name,
                         std::vector<Parameter> parameters, int64_t fewest_rows, int64_t most_rows) {
  const ir::Signature& signature = exportable.request.signature;
  for (ir::BufferId id = 0; id < length(parameters); ++id) {
    if (exportable.absent.contains(id) || exportable.constants.contains(id)) continue;
    parameters[id].is_result = id >= signature.input_count;
    parameters[id].identifier = identifier_of(exportable.request, id);
  }
  return {name, std::move(parameters), signature.aliases, fewest_rows, most_rows};
}

// Only rows read such a maximum, so it needs no value when there are none.
bool is_peak_of_log_softmax(const Scalable& scalable, ir::NodeId peak) {
  const ir::Graph& graph = scalable.request.graph;
  bool has_sum = false;
  ir::NodeSet with_rows;
  for (ir::NodeId id = 0; id < graph.node_count(); ++id) {
    has_sum |= graph[id].reduction == ir::Reduction::ShiftedExpSum && graph[id].operands == graph[peak].operands;
    if (scalable.places[id]) with_rows.insert(id);
  }
  return has_sum && !contains(graph.canonical_order(graph.results(), with_rows), peak);
}

int64_t fewest_rows(const Scalable& scalable) {
  const ir::Graph& graph = scalable.request.graph;
  const auto needs_a_row = [&](ir::NodeId id) {
    return scalable.is_total(id) && !empty_total(graph[id]) && !is_peak_of_log_softmax(scalable, id);
  };
  return std::ranges::any_of(graph.canonical_order(graph.results()), needs_a_row) ? 1 : 0;
}

}  // namespace

Interface scalable_interface(const detail::Exportable& exportable, const std::string& name, const Scalable& scalable,
                             int64_t most_rows) {
  return make_interface(exportable, name, scalable.parameters, std::max(fewest_rows(scalable), scalable.fewest_rows),
                        std::min(most_rows, scalable.most_rows));
}

Interface fixed_interface(const detail::Exportable& exportable, const std::string& name) {
  const ir::Signature& signature = exportable.request.signature;
  return make_interface(exportable, name, fixed_parameters(signature), rows_of(signature), rows_of(signature));
}

}  // namespace postlude::exporting
