// Lets Python read a traced graph and record one node by node, in order to differentiate and to shard it.

#include "binding.hpp"
#include "frontend/trace.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::binding {
namespace {

using ir::Node;
using ir::NodeKind;
using ir::Reduction;

void bind_node(nb::module_& module) {
  nb::enum_<NodeKind>(module, "NodeKind")
      .value("ACCUMULATOR", NodeKind::Accumulator)
      .value("ARGUMENT", NodeKind::Argument)
      .value("CONSTANT", NodeKind::Constant)
      .value("SIZE", NodeKind::Size)
      .value("IOTA", NodeKind::Iota)
      .value("POINTWISE", NodeKind::Pointwise)
      .value("CAST", NodeKind::Cast)
      .value("RELABEL", NodeKind::Relabel)
      .value("RESHAPE", NodeKind::Reshape)
      .value("PERMUTE", NodeKind::Permute)
      .value("SLICE", NodeKind::Slice)
      .value("CONCATENATE", NodeKind::Concatenate)
      .value("BROADCAST", NodeKind::Broadcast)
      .value("REDUCE", NodeKind::Reduce)
      .value("GATHER", NodeKind::Gather)
      .value("ROW_GROUP", NodeKind::RowGroup)
      .value("CHECK", NodeKind::Check)
      .value("COMPOSITE", NodeKind::Composite);
  nb::enum_<ir::Fault>(module, "Fault")
      .value("NONE", ir::Fault::None)
      .value("INDEX", ir::Fault::Index)
      .value("DIVISOR", ir::Fault::Divisor)
      .value("EXPONENT", ir::Fault::Exponent)
      .value("PROBABILITY", ir::Fault::Probability);
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::Sum)
      .value("PRODUCT", Reduction::Product)
      .value("MAX", Reduction::Max)
      .value("MIN", Reduction::Min)
      .value("LOGSUMEXP", Reduction::LogSumExp)
      .value("SHIFTED_EXP_SUM", Reduction::ShiftedExpSum)
      .value("SHIFTED_DOT", Reduction::ShiftedDot)
      .value("SQUARED_DEVIATION", Reduction::SquaredDeviation)
      .value("ARGMAX", Reduction::ArgMax)
      .value("ARGMIN", Reduction::ArgMin);
  nb::class_<Node>(module, "Node")
      .def_ro("kind", &Node::kind)
      .def_ro("dtype", &Node::dtype)
      .def_ro("shape", &Node::shape)
      .def_ro("operands", &Node::operands)
      .def_prop_ro("op", [](const Node& node) { return ir::info(node.op).name; })
      .def_ro("reduction", &Node::reduction)
      .def_ro("dims", &Node::dims)
      .def_ro("start", &Node::start)
      .def_ro("step", &Node::step)
      .def_ro("index", &Node::index)
      .def_ro("fault", &Node::fault)
      .def_prop_ro("bits", [](const Node& node) { return node.value.bits; });
}

// Its nodes and its results. Unlike a compile, this keeps the marks that stop gradients.
std::pair<std::vector<Node>, std::vector<ir::NodeId>> simplified_nodes(const ir::Graph& traced) {
  const ir::Graph graph = transforms::sink_through_log_softmax(transforms::simplify(traced));
  std::vector<Node> nodes;
  nodes.reserve(graph.node_count());
  for (ir::NodeId id = 0; id < graph.node_count(); ++id) nodes.push_back(graph[id]);
  return {nodes, graph.results()};
}

Value add_node(NodeKind kind, DType dtype, Shape shape, const std::vector<Value>& operands, std::string_view op,
               Reduction reduction, Dims dims, int64_t start, int64_t step, std::uint64_t bits, ir::Fault fault) {
  frontend::Trace& trace = frontend::Trace::current();
  Node node{kind, dtype, std::move(shape), {}, ir::op_named(op).value(), reduction, std::move(dims), start, step};
  node.value.bits = bits;
  node.fault = fault;
  for (const Value& operand : operands) node.operands.push_back(trace.node_of(operand));
  return trace.wrap(trace.graph().add(std::move(node)));
}

}  // namespace

void bind_graphs(nb::module_& module) {
  bind_node(module);
  module.def("simplified_nodes", &simplified_nodes).def("add_node", &add_node);
  module.def("comparison_names", [] {
    std::vector<std::string_view> names;
    for (const ir::Operation& operation : ir::operations()) {
      if (operation.typing == ir::Typing::Comparison) names.push_back(operation.name);
    }
    return names;
  });
  module.def("gradient_formulas", [] {
    std::map<std::string_view, std::string_view> formulas;
    for (const ir::Operation& operation : ir::operations()) formulas[operation.name] = operation.gradients;
    return formulas;
  });
}

}  // namespace postlude::binding
