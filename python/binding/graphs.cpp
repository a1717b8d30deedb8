// Lets Python read a graph, in order to show it to other tracers, and run a part of one. Where sizes vary, it sees
// their examples.

#include "binding.hpp"
#include "ir/subgraph.hpp"
#include "transforms/origins.hpp"

namespace postlude::binding {
namespace {

using ir::Graph;
using ir::Node;
using ir::NodeId;
using ir::NodeKind;
using ir::Reduction;

void bind_node(nb::module_& module) {
  nb::enum_<NodeKind>(module, "NodeKind")
      .value("ARGUMENT", NodeKind::Argument)
      .value("CONSTANT", NodeKind::Constant)
      .value("SIZE", NodeKind::Size)
      .value("IOTA", NodeKind::Iota)
      .value("POINTWISE", NodeKind::Pointwise)
      .value("CAST", NodeKind::Cast)
      .value("RELABEL", NodeKind::Relabel)
      .value("BITCAST", NodeKind::Bitcast)
      .value("RESHAPE", NodeKind::Reshape)
      .value("PERMUTE", NodeKind::Permute)
      .value("SLICE", NodeKind::Slice)
      .value("CONCATENATE", NodeKind::Concatenate)
      .value("BROADCAST", NodeKind::Broadcast)
      .value("REDUCE", NodeKind::Reduce)
      .value("GATHER", NodeKind::Gather)
      .value("SCATTER", NodeKind::Scatter)
      .value("LAST_WRITER", NodeKind::LastWriter)
      .value("TOP_K", NodeKind::TopK)
      .value("MATMUL", NodeKind::MatMul)
      .value("GROUPED_MATMUL", NodeKind::GroupedMatMul)
      .value("K_GROUPED_MATMUL", NodeKind::KGroupedMatMul)
      .value("ROW_GROUP", NodeKind::RowGroup)
      .value("CHECK", NodeKind::Check)
      .value("COMPOSITE", NodeKind::Composite);
  nb::enum_<ir::Fault>(module, "Fault")
      .value("NONE", ir::Fault::None)
      .value("INDEX", ir::Fault::Index)
      .value("DIVISOR", ir::Fault::Divisor)
      .value("EXPONENT", ir::Fault::Exponent)
      .value("DEVIATION", ir::Fault::Deviation)
      .value("PROBABILITY", ir::Fault::Probability);
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::Sum)
      .value("PRODUCT", Reduction::Product)
      .value("MAX", Reduction::Max)
      .value("MIN", Reduction::Min)
      .value("LOGSUMEXP", Reduction::LogSumExp)
      .value("SHIFTED_EXP_SUM", Reduction::ShiftedExpSum)
      .value("SHIFTED_DOT", Reduction::ShiftedDot)
      .value("SHIFTED_EXP_DOT", Reduction::ShiftedExpDot)
      .value("SHIFTED_EXP_MOMENT", Reduction::ShiftedExpMoment)
      .value("SHIFTED_CROSS_MOMENT", Reduction::ShiftedCrossMoment)
      .value("SQUARED_DEVIATION", Reduction::SquaredDeviation)
      .value("ARGMAX", Reduction::ArgMax)
      .value("ARGMIN", Reduction::ArgMin);
  nb::class_<Node>(module, "Node")
      .def_ro("kind", &Node::kind)
      .def_ro("dtype", &Node::dtype)
      .def_prop_ro("shape", [](const Node& node) { return node.shape.examples(); })
      .def_ro("operands", &Node::operands)
      .def_prop_ro("op", [](const Node& node) { return ir::info(node.op).name; })
      .def_ro("reduction", &Node::reduction)
      .def_ro("dims", &Node::dims)
      .def_ro("step", &Node::step)
      .def_ro("index", &Node::index)
      .def_ro("fault", &Node::fault)
      .def_prop_ro("value", [](const Node& node) -> std::variant<int64_t, double> {
        if (node.kind == NodeKind::Constant && ir::is_floating(node.dtype)) return node.value.real();
        return node.value.integer();
      });
}

std::vector<std::pair<DType, Shape>> result_specs(const Graph& graph) {
  std::vector<std::pair<DType, Shape>> specs;
  for (const NodeId id : graph.results()) specs.emplace_back(graph[id].dtype, graph[id].shape.examples());
  return specs;
}

bool has(const Graph& graph, NodeKind kind) {
  return std::ranges::any_of(graph.canonical_order(graph.results()), [&](NodeId id) { return graph[id].kind == kind; });
}

}  // namespace

void bind_graphs(nb::module_& module) {
  bind_node(module);
  nb::class_<transforms::Origin>(module, "Origin")
      .def_ro("input", &transforms::Origin::input)
      .def_ro("dim", &transforms::Origin::dim);
  nb::class_<Graph>(module, "Graph")
      .def("__getitem__", [](const Graph& graph, NodeId id) { return graph[id]; })
      .def_prop_ro("results", &result_specs)
      .def_prop_ro("result_nodes", &Graph::results)
      .def("order", [](const Graph& graph) { return graph.canonical_order(graph.results()); })
      .def("has", &has)
      .def_prop_ro("unbound_symbols", &ir::unbound_symbols)
      .def("at_examples", [](const Graph& graph) { return graph.with_sizes(sizes::Substitution::of_examples()); })
      .def("at",
           [](const Graph& graph, Shape numbers) {
             return graph.with_sizes(sizes::Substitution::with_constants(std::move(numbers)));
           })
      .def("origins", &transforms::origins_of);
  nb::class_<ir::Subgraph>(module, "Subgraph")
      .def_ro("graph", &ir::Subgraph::graph)
      .def_ro("inputs", &ir::Subgraph::inputs)
      .def_ro("outputs", &ir::Subgraph::outputs);
}

}  // namespace postlude::binding
