#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>

#include "binding.hpp"
#include "sizes/evaluator.hpp"
#include "transforms/autodiff/gradient_plan.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::binding {
namespace {

using namespace transforms;

bool has_gradient(const ir::Graph& traced, const std::vector<bool>& wanted) {
  const ir::Graph graph = for_deriving(traced);
  const std::vector<bool> connected = connected_to(graph, sources_of(graph, wanted));
  return std::ranges::any_of(graph.results(), [&](ir::NodeId id) -> bool { return connected[id]; });
}

// The graph is taken as it was traced, so a dependence through an empty value counts too.
std::vector<int> inputs_with_gradients(const ir::Graph& traced) {
  std::vector<int> inputs;
  for (const ir::NodeId id : receiving_from(traced, traced.results())) {
    if (traced[id].kind == ir::NodeKind::Argument) inputs.push_back(traced[id].index);
  }
  return inputs;
}

std::pair<GradientPlan, sizes::Evaluator> plan_gradients(const ir::Graph& traced, const Shape& numbers,
                                                         const std::vector<bool>& wanted,
                                                         const Conventions& conventions, const ChunkSizes& chunks,
                                                         bool strict) {
  const sizes::GuardScope scope;
  GradientPlan plan(traced.with_sizes(sizes::Substitution::with_examples(numbers)), wanted, conventions, chunks,
                    strict);
  return {std::move(plan), sizes::Evaluator(scope.guards())};
}

// It decides nothing anew, so the plan's own guards cover it.
std::vector<ir::Subgraph> plan_forward(GradientPlan& plan, const std::vector<ir::NodeId>& nodes) {
  const sizes::GuardScope scope;
  return plan.forward(nodes);
}

std::pair<BackwardPass, sizes::Evaluator> plan_backward(const GradientPlan& plan, const Shape& numbers,
                                                        const std::vector<bool>& present, bool uses_reductions) {
  const sizes::GuardScope scope;
  GradientPlan resized = plan.with_examples(numbers);
  BackwardPass pass = resized.backward(present, uses_reductions);
  return {std::move(pass), sizes::Evaluator(scope.guards())};
}

}  // namespace

void bind_gradients(nb::module_& module) {
  module.attr("SURROGATE_RULE") = ir::kSurrogateRule;
  module.def("has_gradient", &has_gradient).def("as_derivative", &as_derivative);
  module.def("inputs_with_gradients", &inputs_with_gradients);
  nb::class_<Conventions>(module, "Conventions")
      .def(nb::init<decltype(Conventions::derivative_of), decltype(Conventions::share_at_bound), std::set<int>>());
  nb::class_<ChunkSizes>(module, "ChunkSizes")
      .def(nb::init<>())
      .def_rw("smallest", &ChunkSizes::smallest)
      .def_rw("tile", &ChunkSizes::tile)
      .def_rw("deep", &ChunkSizes::deep);
  nb::class_<BackwardPass::Gradient>(module, "Gradient")
      .def_ro("input", &BackwardPass::Gradient::input)
      .def_ro("node", &BackwardPass::Gradient::node)
      .def_ro("is_transposed", &BackwardPass::Gradient::is_transposed);
  nb::class_<BackwardPass>(module, "BackwardPass")
      .def_ro("rounds", &BackwardPass::rounds)
      .def_ro("aligned", &BackwardPass::aligned)
      .def_ro("gradients", &BackwardPass::gradients);
  nb::class_<GradientPlan>(module, "GradientPlan")
      .def_prop_ro("graph", &GradientPlan::graph)
      .def_prop_ro("outputs", &GradientPlan::outputs)
      .def_prop_ro("seeds", &GradientPlan::seeds)
      .def_prop_ro("differentiable", &GradientPlan::differentiable)
      .def_prop_ro("kept", &GradientPlan::kept)
      .def_prop_ro("needed_inputs", &GradientPlan::needed_inputs)
      .def_prop_ro("overwritten_by", &GradientPlan::overwritten_by)
      .def_prop_ro("is_early", &GradientPlan::is_early)
      .def("forward", &plan_forward)
      .def("backward", &plan_backward);
  module.def("plan_gradients", &plan_gradients);
}

}  // namespace postlude::binding
