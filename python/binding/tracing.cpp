#include <memory>

#include "binding.hpp"
#include "frontend/indices.hpp"
#include "frontend/pointwise.hpp"
#include "frontend/products.hpp"
#include "frontend/trace.hpp"
#include "ir/subgraph.hpp"
#include "postlude/error.hpp"

namespace postlude::binding {

/// A `Size` of Python's, and not any other integer, which is a literal.
struct VaryingSize : Size {};

}  // namespace postlude::binding

template <>
struct nanobind::detail::type_caster<postlude::binding::VaryingSize> {
  NB_TYPE_CASTER(postlude::binding::VaryingSize, const_name("int"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (!hasattr(source, "_formula")) return false;
    value = {postlude::binding::size_from_python(source).value_or(0)};
    return true;
  }
};

namespace postlude::binding {
namespace {

using frontend::Trace;
using namespace nb::literals;

// Python cannot say when an object dies, so a trace is opened and closed by hand.
struct OpenTrace {
  std::unique_ptr<Trace> trace;
};

bool has_gradient_from(const Value& x, const std::vector<Value>& sources) {
  Trace& trace = Trace::current();
  const ir::NodeId target = trace.node_of(x);
  std::vector<ir::Node> nodes;
  nodes.reserve(sources.size());
  for (const Value& source : sources) nodes.push_back(trace.graph()[trace.node_of(source)]);
  const ir::Graph& graph = trace.graph();
  return graph.reached_from([&](const ir::Node& node) { return contains(nodes, node); },
                            [&](const ir::Node& node) { return graph.carries_gradient(node); })[target];
}

// Records a graph in the current trace, whose limits do not count it.
std::vector<Value> splice(const ir::Graph& source, const std::vector<Value>& arguments) {
  Trace& trace = Trace::current();
  std::vector<Sizes> shapes(arguments.size());
  std::ranges::transform(arguments, shapes.begin(), shape_of);
  const ir::Graph graph = ir::with_argument_shapes(source, shapes);
  std::vector<ir::NodeId> nodes;
  nodes.reserve(arguments.size());
  for (const Value& argument : arguments) nodes.push_back(trace.node_of(argument));
  std::vector<Value> results;
  for (const ir::NodeId id : ir::splice(trace.graph(), graph, nodes)) results.push_back(trace.wrap(id));
  return results;
}

void bind_value(nb::module_& module) {
  nb::class_<Value> value(module, "Value");
  value.def(nb::init<bool>(), "number"_a.noconvert())
      .def(nb::init<int64_t>(), "number"_a.noconvert())
      .def(nb::init<VaryingSize>(), "size"_a)
      .def(nb::init<double>(), "number"_a)
      .def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("shape", &shape_of)
      .def_prop_ro("weak", &Trace::is_weak)
      .def_prop_ro("is_iota",
                   [](const Value& x) {
                     return Trace::current().graph()[Trace::current().node_of(x)].kind == ir::NodeKind::Iota;
                   })
      .def("has_gradient_from", &has_gradient_from)
      .def("to", &Value::to)
      .def("view", &Value::view)
      .def("relabel", &frontend::relabel)
      .def("with_out_dtype", &frontend::with_out_dtype)
      .def("detach", &frontend::detach)
      .def("__neg__", &neg)
      .def("__invert__", &bitwise_not);
  nb::implicitly_convertible<nb::bool_, Value>();
  nb::implicitly_convertible<nb::int_, Value>();
  nb::implicitly_convertible<nb::float_, Value>();
  nb::implicitly_convertible<VaryingSize, Value>();
  using Binary = Value (*)(const Value&, const Value&);
  for (const auto& [name, function] : std::initializer_list<std::pair<std::string, Binary>>{{"add", add},
                                                                                            {"sub", sub},
                                                                                            {"mul", mul},
                                                                                            {"truediv", div},
                                                                                            {"pow", pow},
                                                                                            {"and", bitwise_and},
                                                                                            {"or", bitwise_or},
                                                                                            {"xor", bitwise_xor}}) {
    value.def(("__" + name + "__").c_str(), function);
    value.def(("__r" + name + "__").c_str(),
              [reflected = function](const Value& y, const Value& x) { return reflected(x, y); });
  }
  value.def("__lt__", &lt).def("__le__", &le).def("__gt__", &gt).def("__ge__", &ge).def("eq", &eq).def("ne", &ne);
}

void bind_operations(nb::module_& module) {
  module.def("operation_names", [] {
    std::vector<std::string_view> names;
    for (const ir::Operation& operation : ir::operations()) names.push_back(operation.name);
    return names;
  });
  module.def(
      "apply",
      [](std::string_view name, const std::vector<Value>& operands, std::optional<DType> dtype) {
        return frontend::apply(ir::op_named(name).value(), operands, dtype);
      },
      "name"_a, "operands"_a, "dtype"_a = nb::none());
  module.def("check", &frontend::check).def("composite", &frontend::composite);
  module.def("full", &frontend::full)
      .def("where", &where)
      .def("reshape", &reshape)
      .def("permute", &permute)
      .def("expand", &expand);
  module.def("slice", &slice)
      .def("cat", &cat)
      .def("stack", &stack)
      .def("arange", &arange)
      .def("gather", &gather)
      .def("index_select", &index_select)
      .def("index_add", &index_add)
      .def("scatter", &frontend::scatter);
  module.def("sum", &sum).def("prod", &prod).def("mean", &mean).def("var", &var).def("amax", &amax).def("amin", &amin);
  module.def("argmax", &argmax).def("argmin", &argmin).def("any", &any).def("all", &all).def("logsumexp", &logsumexp);
  module.def("softmax", &softmax).def("log_softmax", &log_softmax).def("topk", &topk);
  module.def("pad", &pad).def("matmul", &matmul).def("grouped_matmul", &grouped_matmul).def("splice", &splice);
  module.def("rand", nb::overload_cast<const Sizes&, DType, const Value&>(&rand)).def("randn", &randn);
  module.def("exponential", &exponential).def("bernoulli", &bernoulli);
  module.def("call_seed", [] { return Trace::current().call_seed(); });
  module.def("draw_count", [] { return Trace::current().draws().count; });
  module.def("set_draw_count", [](int count) { Trace::current().draws().count = count; });
  module.def("accumulator", &frontend::accumulator, "a"_a, "matrices"_a, "ends"_a.none());
  module.def("per_group", &frontend::per_group, "x"_a, "a"_a, "ends"_a.none());
}

}  // namespace

void bind_tracing(nb::module_& module) {
  bind_value(module);
  bind_operations(module);
  nb::class_<OpenTrace>(module, "Trace")
      .def("__init__",
           [](OpenTrace* self, DType default_float) { new (self) OpenTrace{std::make_unique<Trace>(default_float)}; })
      .def("argument",
           [](OpenTrace& self, int index, const ir::Buffer& buffer) { return self.trace->argument(index, buffer); })
      .def("missing", [](OpenTrace& self, DType dtype, double fill,
                         bool is_scalar) { return self.trace->missing(dtype, fill, is_scalar); })
      .def("set_call_seed", [](OpenTrace& self, const Value& seed) { self.trace->draws().call_seed = seed; })
      .def_prop_ro("uses_call_seed", [](OpenTrace& self) { return self.trace->draws().uses_call_seed; })
      .def("finish", [](OpenTrace& self, const std::vector<Value>& results) { return self.trace->finish(results); })
      .def("close", [](OpenTrace& self) { self.trace.reset(); });
}

}  // namespace postlude::binding
