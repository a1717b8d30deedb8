#include "postlude/fused.hpp"

#include <deque>
#include <iostream>
#include <mutex>

#include "frontend/language/script.hpp"
#include "frontend/trace.hpp"
#include "ir/product.hpp"
#include "postlude/error.hpp"
#include "runtime/exportable.hpp"
#include "runtime/views.hpp"
#include "support/fork_safety.hpp"
#include "support/text.hpp"
#include "support/warnings.hpp"

namespace postlude {
namespace {

using ir::Buffer;
using ir::KernelArgument;

constexpr std::size_t kMemoisedSignatures = 1024;

// A call's tensors and numbers, checked and in the order of a signature.
struct Call {
  Call(const TensorView& a, const Matrices& b, const std::vector<Argument>& given,
       const std::vector<TensorView>& outputs, const std::vector<std::string>& names)
      : arguments(given), device(a.device) {
    signature.argument_count = length(arguments);
    if (b.views.empty()) throw ArgumentError("b has no matrices");
    signature.matrix_count = length(b.views);
    signature.grouped = b.ends.has_value();
    signature.buffers = {take("a", a), take(b.views.size() > 1 ? "b[0]" : "b", b.views[0])};
    for (int i = 0; i < length(arguments); ++i) {
      const std::string name = i < length(names) ? names[i] : text_of("argument ", i);
      signature.buffers.push_back(std::visit([&](const auto& argument) { return take(name, argument); }, arguments[i]));
    }
    for (int i = 1; i < length(b.views); ++i) signature.buffers.push_back(take(text_of("b[", i, "]"), b.views[i]));
    if (b.ends) signature.buffers.push_back(take("ends", *b.ends));
    for (const TensorView& output : outputs) results.push_back(take(text_of("result ", results.size()), output));
  }

  Buffer take(const std::string& name, const TensorView& view) {
    if (view.device != device) throw ArgumentError(text_of(name, " is not on the same device as a"));
    words.push_back(reinterpret_cast<KernelArgument>(view.data));
    return runtime::buffer_of(name, view);
  }
  Buffer take(const std::string& name, const PerGroup& argument) { return take(name, argument.values); }
  Buffer take(const std::string& name, double number) {
    return by_value(name, DType::Float64, ir::Scalar::of_real(number).bits);
  }
  Buffer take(const std::string& name, int64_t number) { return by_value(name, DType::Int64, number); }
  Buffer take(const std::string& name, const Missing& absent) {
    fills.push_back(ir::Scalar::of_real(absent.fill).integer());
    return by_value(name, absent.dtype, 0);
  }
  Buffer by_value(const std::string& name, DType dtype, KernelArgument word) {
    words.push_back(word);
    return runtime::number_buffer(name, dtype);
  }

  ir::Signature with_results() const {
    ir::Signature whole = signature;
    whole.buffers.insert(whole.buffers.end(), results.begin(), results.end());
    whole.aliases = runtime::find_aliases(whole, words);
    return whole;
  }

  // Equal for two calls exactly when one executable serves both.
  Shape key() const {
    const ir::Signature whole = with_results();
    Shape numbers = {static_cast<int64_t>(device.kind),
                     device.index,
                     whole.argument_count,
                     whole.matrix_count,
                     whole.result(0),
                     length(whole.buffers)};
    for (const Argument& argument : arguments) numbers.push_back(static_cast<int64_t>(argument.index()));
    numbers.insert(numbers.end(), fills.begin(), fills.end());
    for (const Buffer& buffer : whole.buffers) {
      numbers.insert(numbers.end(), {static_cast<int64_t>(buffer.dtype), buffer.alignment, length(buffer.shape)});
      numbers.insert(numbers.end(), buffer.shape.begin(), buffer.shape.end());
      numbers.insert(numbers.end(), buffer.strides.begin(), buffer.strides.end());
    }
    for (const auto& [argument, result] : whole.aliases) numbers.insert(numbers.end(), {argument, result});
    return numbers;
  }

  const std::vector<Argument>& arguments;
  Device device;
  ir::Signature signature;  // without the results
  std::vector<Buffer> results;
  std::vector<KernelArgument> words;
  Shape fills;
};

void* allocate(const CallOptions& options, std::size_t bytes) {
  void* const memory = options.allocate_workspace(bytes);
  if (memory == nullptr || reinterpret_cast<KernelArgument>(memory) % ir::kFullAlignment != 0)
    throw ArgumentError("allocate_workspace gave a null or misaligned pointer");
  return memory;
}

}  // namespace

class detail::FusedState {
 public:
  FusedState(Epilogue epilogue, const Options& options, std::vector<std::string> names)
      : epilogue_(std::move(epilogue)), options_(options), names_(std::move(names)) {}

  const Epilogue& epilogue() const { return epilogue_; }
  const std::vector<std::string>& names() const { return names_; }

  ir::Graph trace(const Call& call) const { return trace(call.signature, call.arguments); }

  ir::Graph trace(const ir::Signature& signature, const std::vector<Argument>& arguments) const {
    frontend::Trace trace;
    std::vector<Value> values = {trace.accumulator(signature.buffers[ir::Signature::kA], ir::b_as_one(signature))};
    for (int i = 0; i < length(arguments); ++i) {
      const auto* absent = std::get_if<Missing>(&arguments[i]);
      values.push_back(absent != nullptr ? trace.missing(absent->dtype, absent->fill)
                                         : trace.argument(i, signature.buffers[ir::Signature::argument(i)]));
      if (std::holds_alternative<PerGroup>(arguments[i])) values.back() = trace.per_group(values.back(), signature);
    }
    return trace.finish(epilogue_(values));
  }

  runtime::Request request(const Call& call) const {
    runtime::Request request{trace(call), call.signature, call.device, options_, {}};
    runtime::add_results(request.signature, request.graph, call.results);
    request.signature.aliases = call.with_results().aliases;
    return request;
  }

  std::shared_ptr<const runtime::Compiled> compiled(const Call& call, const CallOptions& options) {
    const bool on_gpu = call.device.kind == Device::Kind::Cuda;
    Shape key = call.key();
    const int multiprocessors =
        on_gpu ? runtime::CudaDevice::get(call.device.index).multiprocessors(options.stream) : 0;
    key.push_back(multiprocessors);
    {
      const std::lock_guard lock(memo_mutex());
      if (const auto found = memo_.find(key); found != memo_.end()) return found->second;
    }
    runtime::Request wanted = request(call);
    wanted.multiprocessors = multiprocessors;
    runtime::SampleCall sample{call.words, options.stream};
    if (options.allocate_workspace) sample.allocate = [&](std::size_t bytes) { return allocate(options, bytes); };
    auto fresh = std::make_shared<const runtime::Compiled>(runtime::compile(wanted, sample));
    for (const std::string& warning : take_warnings()) std::cerr << "postlude: " << warning << "\n";
    const std::lock_guard lock(memo_mutex());
    if (!fresh->provisional && memo_.emplace(key, fresh).second) arrivals_.push_back(std::move(key));
    for (; arrivals_.size() > kMemoisedSignatures; arrivals_.pop_front()) memo_.erase(arrivals_.front());
    return fresh;
  }

 private:
  Epilogue epilogue_;
  Options options_;
  std::vector<std::string> names_;  // of the arguments, if the epilogue has any for them
  std::map<Shape, std::shared_ptr<const runtime::Compiled>> memo_;
  std::deque<Shape> arrivals_;
};

void detail::wrong_argument_count(std::size_t given, std::size_t taken) {
  throw ArgumentError(text_of("the epilogue takes ", taken, " arguments after the product, and was given ", given));
}

Fused::Fused(detail::Epilogue epilogue, const Options& options, std::vector<std::string> argument_names)
    : state_(std::make_shared<detail::FusedState>(std::move(epilogue), options, std::move(argument_names))) {}

Fused fuse(std::string_view text, const Options& options) {
  const auto script = std::make_shared<const language::Script>(language::parse({std::string(text), "<epilogue>"}));
  const auto epilogue = [script](const std::vector<Value>& values) {
    return language::evaluate(*script, values[0], {values.begin() + 1, values.end()}).values;
  };
  return {epilogue, options, script->argument_names()};
}

void Fused::operator()(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments,
                       const std::vector<TensorView>& results, const CallOptions& options) const {
  if (results.empty()) throw ArgumentError("a call needs a view for each result; result_specs gives their shapes");
  const Call call(a, b, arguments, results, state_->names());
  for (int i = 0; i < length(call.words); ++i) {
    const int inputs = length(call.signature.buffers);
    const Buffer& buffer = i < inputs ? call.signature.buffers[i] : call.results[i - inputs];
    if (call.words[i] == 0 && !buffer.by_value && !contains(buffer.shape, 0)) {
      throw ArgumentError(
          text_of(buffer.name, " is a null pointer; pass missing(dtype) for an argument that is absent"));
    }
  }
  const std::shared_ptr<const runtime::Compiled> compiled = state_->compiled(call, options);
  const bool borrows = compiled->workspace_bytes > 0 && options.allocate_workspace;
  void* const workspace = borrows ? allocate(options, compiled->workspace_bytes) : nullptr;
  compiled->executable->run(call.words, workspace, options.stream);
}

std::vector<TensorSpec> Fused::result_specs(const TensorView& a, const Matrices& b,
                                            const std::vector<Argument>& arguments) const {
  const ir::Graph graph = state_->trace({a, b, arguments, {}, state_->names()});
  std::vector<TensorSpec> specs;
  for (const ir::NodeId result : graph.results()) specs.push_back({graph[result].dtype, graph[result].shape});
  return specs;
}

Report Fused::explain(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments,
                      const std::vector<TensorView>& results) const {
  const Call call(a, b, arguments, results, state_->names());
  detail::Exportable exportable{state_->request(call), [state = state_, arguments](const std::vector<Buffer>& inputs) {
                                  return state->trace({inputs, length(arguments), {}}, arguments);
                                }};
  for (int i = 0; i < length(arguments); ++i) {
    if (std::holds_alternative<Missing>(arguments[i])) exportable.absent.insert(ir::Signature::argument(i));
  }
  Report report = runtime::explain(exportable.request);
  report.exportable = std::make_shared<const detail::Exportable>(std::move(exportable));
  return report;
}

void Fused::operator()(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments,
                       const std::vector<TensorView>& results, const CallOptions& options) const {
  (*this)(a, Matrices{b}, arguments, results, options);
}

std::vector<TensorSpec> Fused::result_specs(const TensorView& a, const TensorView& b,
                                            const std::vector<Argument>& arguments) const {
  return result_specs(a, Matrices{b}, arguments);
}

Report Fused::explain(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments,
                      const std::vector<TensorView>& results) const {
  return explain(a, Matrices{b}, arguments, results);
}

Fused Fused::with_options(const Options& options) const { return {state_->epilogue(), options, state_->names()}; }

}  // namespace postlude
