#include "runtime/compilation.hpp"

#include "postlude/error.hpp"
#include "reference/interpreter.hpp"
#include "runtime/host_processor.hpp"
#include "runtime/symbolic_call.hpp"
#include "runtime/tuning.hpp"
#include "support/text.hpp"
#include "support/warnings.hpp"

namespace postlude::runtime {
namespace {

using codegen::cuda::Gpu;

class Interpreted final : public Executable {
 public:
  explicit Interpreted(const Request& request) : request_(fixed_at_examples(request)) {}

  void run(std::span<const int64_t> /*sizes*/, std::span<const ir::KernelArgument> arguments, void* /*workspace*/,
           void* /*stream*/) const override {
    reference::interpret(request_.graph, request_.signature, arguments);
  }

 private:
  static Request fixed_at_examples(const Request& request) {
    sizes::GuardScope& scope = sizes::GuardScope::current();
    return with_sizes(request, sizes::Substitution([&](int index, int64_t example) {
                        scope.add({symbol(index, example) - example, sizes::Guard::Relation::Zero});
                        return example;
                      }));
  }

  Request request_;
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

Planned plan_once(const Request& request, const transforms::Dump& dump) {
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
  return planned;
}

// Only a final plan is held to what was asked for, as an earlier attempt may have seen less structure.
Planned checked(const Request& request, Planned planned) {
  if (request.options.target == Target::Reference) return planned;
  if (!wants_gpu(request)) require_schedule(planned.plan, request.switches.schedule);
  if (request.options.strict && !planned.plan.splits.empty()) {
    throw UnsupportedError(text_of("strict: on ", planned.target,
                                   " an accumulator-sized intermediate must be stored, because of ",
                                   join(planned.plan.splits, "; and ")));
  }
  return planned;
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

// Kernels fix N and K, and the compiler sees more structure in numbers than in symbols. So a plan that has eliminated
// some symbols is made again without them.
Planned plan_request(const Request& request, const transforms::Dump& dump) {
  if (request.numbers.empty()) {
    const sizes::GuardScope unused;
    return checked(request, plan_once(request, dump));
  }
  sizes::GuardScope& scope = sizes::GuardScope::current();
  for (Request current = request;;) {
    const sizes::GuardScope attempt(&scope);
    Planned planned = plan_once(current, {});
    sizes::Guards equalities = sizes::plain_equalities(attempt.guards());
    sizes::Substitution solved = sizes::solve(equalities);
    bool has_eliminated = false;
    for (int index = 0; index < length(request.numbers); ++index) {
      const Size own = symbol(index, request.numbers[index]);
      if (sizes::identical(own, solved(own))) continue;
      scope.add({own - solved(own), sizes::Guard::Relation::Zero});
      has_eliminated = true;
    }
    if (!has_eliminated) {
      for (const sizes::Guard& guard : attempt.guards()) scope.add(guard);
      return checked(request, dump ? plan_once(current, dump) : std::move(planned));
    }
    current = with_sizes(current, solved);
  }
}

std::optional<Compiled> Loaded::at(std::span<const int64_t> numbers, sizes::Choices& choices) const {
  std::optional<Shape> values = evaluator.run(numbers, choices);
  if (!values) return std::nullopt;
  const int64_t bytes = (*values)[workspace_bytes];
  return Compiled{executable, std::move(*values), bytes, provisional, partly_written};
}

Compiled Loaded::at_examples(std::span<const int64_t> numbers) const {
  sizes::Choices choices;
  std::optional<Compiled> compiled = at(numbers, choices);
  if (!compiled) throw ArgumentError("the call's sizes are too large for 64-bit arithmetic");
  return std::move(*compiled);
}

Loaded load(const Request& request, const SampleCall& call) {
  if (wants_gpu(request) != on_gpu(request)) {
    throw ArgumentError(on_gpu(request) ? "this target runs on the host, but the tensors are on a GPU"
                                        : "this target runs on a GPU, but the tensors are on the host");
  }
  const sizes::GuardScope scope;
  const bool tunes = request.options.tune && on_gpu(request);
  const std::optional<Request> tuned = tunes ? tune(request, call) : std::nullopt;
  Planned planned = plan_request(tuned ? *tuned : request);

  std::optional<compile::HostCompiler> compiler;
  if (!on_gpu(request) && request.options.target != Target::Reference && !(compiler = compile::HostCompiler::find())) {
    warn_once(
        "there is no C++ compiler (install g++ or clang++, or set CXX), so functions are interpreted, which is slow");
  }
  Loaded loaded;
  loaded.provisional = tunes && !tuned;
  if (!on_gpu(request) && !compiler) loaded.executable = std::make_shared<Interpreted>(request);
  if (!loaded.executable) loaded.partly_written = planned.plan.partly_written;
  loaded.evaluator = sizes::Evaluator(scope.guards());
  loaded.workspace_bytes = loaded.evaluator.add(loaded.executable ? 0 : planned.plan.workspace_bytes);
  if (on_gpu(request)) loaded.executable = load_for_cuda(planned.plan, loaded.evaluator, request.device.index);
  if (compiler) loaded.executable = load_for_cpu(planned.plan, loaded.evaluator, *compiler);
  return loaded;
}

}  // namespace postlude::runtime
