#include "runtime/compilation.hpp"

#include "postlude/error.hpp"
#include "reference/interpreter.hpp"
#include "runtime/host_processor.hpp"
#include "runtime/tuning.hpp"
#include "support/text.hpp"
#include "support/warnings.hpp"

namespace postlude::runtime {
namespace {

using codegen::cuda::Gpu;

class Interpreted final : public Executable {
 public:
  explicit Interpreted(const Request& request) : graph_(request.graph), signature_(request.signature) {}

  void run(std::span<const ir::KernelArgument> arguments, void* /*workspace*/, void* /*stream*/) const override {
    reference::interpret(graph_, signature_, arguments);
  }

 private:
  ir::Graph graph_;
  ir::Signature signature_;
};

bool on_gpu(const Request& request) { return request.device.kind == Device::Kind::Cuda; }

bool wants_gpu(const Request& request) {
  const Target target = request.options.target;
  return target == Target::Sm80 || target == Target::Sm90 || (target == Target::Auto && on_gpu(request));
}

codegen::cuda::Settings cuda_settings(const Request& request) {
  const Options& options = request.options;
  const int asked = request.switches.architecture;
  Gpu gpu = asked != 0        ? Gpu::typical(asked)
            : on_gpu(request) ? CudaDevice::get(request.device.index).gpu()
                              : Gpu::typical(options.target == Target::Sm90 ? 90 : 80);
  if (request.multiprocessors != 0) gpu.multiprocessors = request.multiprocessors;
  if (options.target == Target::Sm90 && gpu.architecture != 90) {
    throw TargetError(
        text_of("target sm90 needs a Hopper GPU, and this one is sm_", gpu.architecture, "; use auto or sm80"));
  }
  const bool hopper = gpu.architecture == 90 && options.target != Target::Sm80;
  return {gpu, hopper ? codegen::cuda::kSm90 : codegen::cuda::kSm80, options.precise, options.tf32, request.switches};
}

void require_schedule(const codegen::Plan& plan, const std::string& name) {
  const auto has_it = [&](const codegen::Launch& launch) { return contains(launch.schedules, name); };
  if (!name.empty() && std::ranges::none_of(plan.launches, has_it))
    throw ArgumentError(text_of("no product of this call has a schedule named ", name));
}

}  // namespace

void add_results(ir::Signature& signature, const ir::Graph& graph, const std::vector<ir::Buffer>& given) {
  const std::vector<ir::NodeId>& results = graph.results();
  if (!given.empty() && given.size() != results.size()) {
    throw ArgumentError(text_of("the function has ", results.size(), results.size() == 1 ? " result" : " results",
                                ", but out has ", given.size()));
  }
  for (int i = 0; i < length(results); ++i) {
    const ir::Node& node = graph[results[i]];
    if (!given.empty() && given[i].shape != node.shape) {
      throw ArgumentError(text_of(given[i].name, " has shape ", ir::to_string(given[i].shape),
                                  ", but that result has shape ", ir::to_string(node.shape)));
    }
    signature.buffers.push_back(
        given.empty() ? ir::Buffer{text_of("result ", i), node.dtype, node.shape, ir::contiguous_strides(node.shape)}
                      : given[i]);
  }
}

Planned plan_request(const Request& request, const transforms::Dump& dump) {
  if (request.options.target == Target::Reference) return {"reference", 0, request.graph, {}};
  Planned planned{{}, 0, transforms::optimise(request.graph, dump), {}};
  std::unique_ptr<codegen::Target> target;
  if (wants_gpu(request)) {
    const codegen::cuda::Settings settings = cuda_settings(request);
    planned.architecture = settings.gpu.architecture;
    target = codegen::cuda::make_target(settings);
  } else {
    target = codegen::cpu::make_target(host_processor(), request.options.strict, request.switches);
  }
  planned.target = target->name();
  planned.plan = codegen::make_plan(planned.optimised, request.signature, *target, request.switches.general, dump);
  if (!wants_gpu(request)) require_schedule(planned.plan, request.switches.schedule);
  if (request.options.strict && !planned.plan.splits.empty()) {
    throw UnsupportedError(text_of("strict: on ", planned.target,
                                   " an accumulator-sized intermediate must be stored, because of ",
                                   join(planned.plan.splits, "; and ")));
  }
  return planned;
}

Compiled compile(const Request& request, const SampleCall& call) {
  if (wants_gpu(request) != on_gpu(request)) {
    throw ArgumentError(on_gpu(request) ? "this target runs on the host, but the tensors are on a GPU"
                                        : "this target runs on a GPU, but the tensors are on the host");
  }
  if (request.options.tune && on_gpu(request)) return compile_tuned(request, call);
  Planned planned = plan_request(request);
  const int64_t workspace_bytes = planned.plan.workspace_bytes;
  if (on_gpu(request)) return {load_for_cuda(std::move(planned.plan), request.device.index), workspace_bytes};
  if (request.options.target != Target::Reference) {
    if (const std::optional<compile::HostCompiler> compiler = compile::HostCompiler::find())
      return {load_for_cpu(std::move(planned.plan), *compiler), workspace_bytes};
    warn_once(
        "there is no C++ compiler (install g++ or clang++, or set CXX), so functions are interpreted, which is slow");
  }
  return {std::make_unique<Interpreted>(request)};
}

}  // namespace postlude::runtime
