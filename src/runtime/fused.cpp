#include "postlude/fused.hpp"

#include <iostream>
#include <mutex>

#include "frontend/language/script.hpp"
#include "postlude/error.hpp"
#include "runtime/call.hpp"
#include "runtime/exportable.hpp"
#include "runtime/plans.hpp"
#include "support/fork_safety.hpp"
#include "support/text.hpp"
#include "support/warnings.hpp"

namespace postlude {
namespace {

using runtime::Arguments;
using runtime::Call;

constexpr std::size_t kMemoisedCalls = 1024;
constexpr int kMemoisedTraces = 256;  // for each kind of call

void* allocate(const CallOptions& options, std::size_t bytes) {
  void* const memory = options.allocate_workspace(bytes);
  if (memory == nullptr || reinterpret_cast<ir::KernelArgument>(memory) % ir::kFullAlignment != 0)
    throw ArgumentError("allocate_workspace gave a null or misaligned pointer");
  return memory;
}

Fused from_text(std::string_view text, language::Form form, const Options& options) {
  const bool is_epilogue = form == language::Form::Epilogue;
  const auto script = std::make_shared<const language::Script>(
      language::parse({std::string(text), is_epilogue ? "<epilogue>" : "<function>"}, form));
  const auto trace = [script, is_epilogue](const std::vector<Value>& values) {
    const std::optional<Value> accumulator = is_epilogue ? std::optional(values[0]) : std::nullopt;
    return language::evaluate(*script, accumulator, {values.begin() + (is_epilogue ? 1 : 0), values.end()}).values;
  };
  return {{trace, is_epilogue, script->argument_names()}, options};
}

}  // namespace

class detail::FusedState : public std::enable_shared_from_this<FusedState> {
 public:
  FusedState(Function function, const Options& options) : function_(std::move(function)), options_(options) {}

  const Function& function() const { return function_; }

  template <class... Parts>
  Call call(const std::vector<TensorView>& results, const Parts&... parts) const {
    return {Arguments(parts..., function_.is_epilogue), results, function_.argument_names};
  }

  void run(const Call& call, const CallOptions& options) {
    const std::vector<ir::Buffer>& buffers = call.signature.buffers;
    if (length(buffers) == call.signature.input_count)
      throw ArgumentError("a call needs a view for each result; result_specs gives their shapes");
    for (int i = 0; i < length(buffers); ++i) {
      if (call.kernel_arguments[i] != 0 || buffers[i].by_value || contains(buffers[i].shape, 0)) continue;
      throw ArgumentError(
          text_of(buffers[i].name, " is a null pointer; pass missing(dtype) for an argument that is absent"));
    }
    const std::shared_ptr<const runtime::Compiled> found = compiled(call, options);
    const bool borrows = found->workspace_bytes > 0 && options.allocate_workspace;
    found->run(call.kernel_arguments, borrows ? allocate(options, found->workspace_bytes) : nullptr, options.stream);
  }

  std::vector<TensorSpec> result_specs(const Call& call) {
    const Shape numbers = runtime::numbers_of(call.signature.buffers);
    return plans_for(call, numbers)->results_at(numbers).value();
  }

  Report explain(const Call& call) {
    const auto retrace = [state = shared_from_this(),
                          arguments = call.arguments](const std::vector<ir::Buffer>& buffers) {
      return arguments.trace(state->function_, buffers);
    };
    const Shape numbers = runtime::numbers_of(call.signature.buffers);
    Exportable exportable{plans_for(call, numbers)->request_at(numbers), retrace};
    exportable.request.signature.aliases = call.signature.aliases;
    for (ir::BufferId id = 0; id < call.signature.input_count; ++id) {
      if (std::holds_alternative<Missing>(call.arguments.values[id])) exportable.absent.insert(id);
    }
    Report report = runtime::explain(exportable.request);
    report.exportable = std::make_shared<const Exportable>(std::move(exportable));
    return report;
  }

 private:
  // The traces of calls that differ only in their numbers.
  struct Family {
    std::vector<std::shared_ptr<runtime::Plans>> traces;  // the newest first
    runtime::Positions varying;
  };

  std::shared_ptr<runtime::Plans> plans_for(const Call& call, const Shape& numbers) {
    const Shape key = call.key();
    Family family = [&] {
      const std::lock_guard lock(memo_mutex());
      return families_.contains(key) ? families_.at(key) : Family{};
    }();
    for (const auto& known : family.traces) {
      if (known->results_at(numbers)) return known;
    }
    const std::vector<ir::Buffer>& buffers = call.signature.buffers;
    const std::vector inputs(buffers.begin(), buffers.begin() + call.signature.input_count);
    family.varying.merge(runtime::likely_to_vary(inputs));
    if (!family.traces.empty()) family.traces.front()->note_differences(numbers, family.varying);
    runtime::SymbolicCall symbolic(inputs, family.varying);
    const runtime::Request request{call.arguments.trace(function_, symbolic.inputs()),
                                   {symbolic.inputs(), length(inputs)},
                                   call.device,
                                   options_,
                                   {},
                                   {call.arguments.operand_count()}};
    auto fresh =
        std::make_shared<runtime::Plans>(symbolic.finish(request, {buffers.begin() + length(inputs), buffers.end()}));
    family.traces.resize(std::min(length(family.traces), kMemoisedTraces - 1));
    family.traces.insert(family.traces.begin(), fresh);
    const std::lock_guard lock(memo_mutex());
    if (families_.size() == kMemoisedCalls) families_.clear();
    families_[key] = std::move(family);
    return fresh;
  }

  std::shared_ptr<const runtime::Compiled> compiled(const Call& call, const CallOptions& options) {
    const bool on_gpu = call.device.kind == Device::Kind::Cuda;
    const int multiprocessors =
        on_gpu ? runtime::CudaDevice::get(call.device.index).multiprocessors(options.stream) : 0;
    const Shape numbers = runtime::numbers_of(call.signature.buffers);
    Shape key = call.key();
    key.insert(key.end(), numbers.begin(), numbers.end());
    key.push_back(multiprocessors);
    for (const auto& [input, result] : call.signature.aliases) key.insert(key.end(), {input, result});
    {
      const std::lock_guard lock(memo_mutex());
      if (const auto found = memo_.find(key); found != memo_.end()) return found->second;
    }
    runtime::SampleCall sample{call.kernel_arguments, options.stream};
    if (options.allocate_workspace) sample.allocate = [&](std::size_t bytes) { return allocate(options, bytes); };
    auto fresh = std::make_shared<const runtime::Compiled>(
        plans_for(call, numbers)->compile(numbers, call.signature.aliases, multiprocessors, sample));
    for (const std::string& warning : take_warnings()) std::cerr << "postlude: " << warning << "\n";
    const std::lock_guard lock(memo_mutex());
    if (memo_.size() == kMemoisedCalls) memo_.clear();  // each is quick to make again
    if (!fresh->provisional) memo_.emplace(std::move(key), fresh);
    return fresh;
  }

  Function function_;
  Options options_;
  std::map<Shape, Family> families_;
  std::map<Shape, std::shared_ptr<const runtime::Compiled>> memo_;
};

void detail::wrong_argument_count(std::size_t given, std::size_t taken, bool is_epilogue) {
  if (!is_epilogue) throw ArgumentError(text_of("the function takes ", taken, " arguments, and was given ", given));
  throw ArgumentError(
      text_of("the epilogue takes ", taken - 1, " arguments after the product, and was given ", given - 1));
}

Fused::Fused(detail::Function function, const Options& options)
    : state_(std::make_shared<detail::FusedState>(std::move(function), options)) {}

Fused jit(std::string_view text, const Options& options) { return from_text(text, language::Form::Function, options); }

Fused fuse(std::string_view text, const Options& options) { return from_text(text, language::Form::Epilogue, options); }

void Fused::operator()(const std::vector<Argument>& arguments, const std::vector<TensorView>& results,
                       const CallOptions& options) const {
  state_->run(state_->call(results, arguments), options);
}

void Fused::operator()(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments,
                       const std::vector<TensorView>& results, const CallOptions& options) const {
  state_->run(state_->call(results, a, b, arguments), options);
}

void Fused::operator()(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments,
                       const std::vector<TensorView>& results, const CallOptions& options) const {
  (*this)(a, Matrices{b}, arguments, results, options);
}

std::vector<TensorSpec> Fused::result_specs(const std::vector<Argument>& arguments) const {
  return state_->result_specs(state_->call({}, arguments));
}

std::vector<TensorSpec> Fused::result_specs(const TensorView& a, const Matrices& b,
                                            const std::vector<Argument>& arguments) const {
  return state_->result_specs(state_->call({}, a, b, arguments));
}

std::vector<TensorSpec> Fused::result_specs(const TensorView& a, const TensorView& b,
                                            const std::vector<Argument>& arguments) const {
  return result_specs(a, Matrices{b}, arguments);
}

Report Fused::explain(const std::vector<Argument>& arguments, const std::vector<TensorView>& results) const {
  return state_->explain(state_->call(results, arguments));
}

Report Fused::explain(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments,
                      const std::vector<TensorView>& results) const {
  return state_->explain(state_->call(results, a, b, arguments));
}

Report Fused::explain(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments,
                      const std::vector<TensorView>& results) const {
  return explain(a, Matrices{b}, arguments, results);
}

Fused Fused::with_options(const Options& options) const { return {state_->function(), options}; }

}  // namespace postlude
