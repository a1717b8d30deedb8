#include "runtime/symbolic_call.hpp"

#include <numeric>

namespace postlude::runtime {

using ir::Buffer;

Shape numbers_of(const std::vector<Buffer>& buffers) {
  Shape numbers;
  for (const Buffer& buffer : buffers) {
    for (const Sizes* sizes : {&buffer.shape, &buffer.strides})
      std::ranges::transform(*sizes, std::back_inserter(numbers), &Size::example);
  }
  return numbers;
}

Positions all_extents(const std::vector<Buffer>& inputs) {
  Positions positions;
  int first = 0;
  for (const Buffer& buffer : inputs) {
    for (int dim = 0; dim < length(buffer.shape); ++dim) positions.insert(first + dim);
    first += 2 * length(buffer.shape);
  }
  return positions;
}

Positions likely_to_vary(const std::vector<Buffer>& inputs) {
  const auto first = std::ranges::find_if(inputs, [](const Buffer& buffer) { return !buffer.shape.empty(); });
  if (first == inputs.end()) return {};
  const Shape shape = first->shape.examples();
  const Shape strides = first->strides.examples();
  // The last extent varies too where it is the outermost in memory, as a weight gradient's K is.
  const bool last_is_outermost = std::ranges::max_element(strides) == strides.end() - 1 || shape.size() == 1;
  const int count = length(shape) - (last_is_outermost ? 0 : 1);
  std::set<int64_t> likely;
  for (int start = 0; start < count; ++start) {
    for (int end = start + 1; end <= count; ++end)
      likely.insert(ir::element_count(Sizes(shape.begin() + start, shape.begin() + end)).value());
  }
  const Shape numbers = numbers_of(inputs);
  Positions positions = all_extents(inputs);
  std::erase_if(positions, [&](int at) { return at < length(shape) ? at >= count : !likely.contains(numbers[at]); });
  return positions;
}

SymbolicCall::SymbolicCall(std::vector<Buffer> inputs, Positions varying)
    : inputs_(std::move(inputs)), varying_(std::move(varying)) {
  for (Buffer& buffer : inputs_) add_symbols(buffer);
}

// A stride that steps over the whole of another dimension is taken to grow with it, as a contiguous array's do.
void SymbolicCall::add_symbols(Buffer& buffer) {
  const int rank = length(buffer.shape);
  for (Sizes* sizes : {&buffer.shape, &buffer.strides}) {
    for (Size& size : *sizes) {
      const int position = length(numbers_);
      const int64_t number = numbers_.emplace_back(size.example());
      size = varying_.contains(position) && number >= sizes::kLeastSymbol ? symbol(position, number) : number;
    }
  }
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int dim) { return std::abs(buffer.strides[dim].example()); });
  std::map<int64_t, Size> spans;
  for (const int dim : order) {
    if (buffer.shape[dim] == 1) continue;
    Size& stride = buffer.strides[dim];
    if (const auto span = spans.find(stride.example()); span != spans.end()) stride = span->second;
    if (const Size span = stride * buffer.shape[dim]; span.example() != 0) spans.emplace(span.example(), span);
  }
  pattern_.insert(pattern_.end(), buffer.shape.begin(), buffer.shape.end());
  for (int dim = 0; dim < rank; ++dim)
    pattern_.push_back(buffer.shape[dim] == 1 ? std::nullopt : std::optional(buffer.strides[dim]));
}

Traced SymbolicCall::finish(Request request, std::vector<Buffer> outputs) {
  const std::vector<ir::NodeId>& results = request.graph.results();
  for (int i = 0; i < std::min(length(outputs), length(results)); ++i) {
    const Sizes& shape = request.graph[results[i]].shape;
    for (int dim = 0; dim < std::min(length(shape), length(outputs[i].shape)); ++dim) {
      if (!shape[dim].is_constant()) varying_.insert(length(numbers_) + dim);
    }
    add_symbols(outputs[i]);
  }
  add_results(request.signature, request.graph, outputs);
  for (const std::optional<Size>& size : pattern_) {
    if (size && scope_.was_bypassed()) size->value();
  }

  Traced traced{{}, pattern_, scope_.guards()};
  sizes::Substitution solved = sizes::solve(traced.guards);
  for (const sizes::Guard& guard : scope_.guards()) {
    std::set<int> symbols;
    sizes::add_symbols(guard.size, symbols);
    const bool fixes = guard.relation == sizes::Guard::Relation::Zero && !guard.branch.empty() &&
                       *symbols.begin() < length(inputs_[0].shape) &&
                       solved(symbol(*symbols.begin(), numbers_[*symbols.begin()])).is_constant();
    if (fixes && request.fixed_by.empty()) request.fixed_by = guard.branch;
  }
  for (std::optional<Size>& size : traced.pattern) {
    if (size) size = solved(*size);
  }
  request.numbers = numbers_;
  traced.request = with_sizes(std::move(request), std::move(solved));
  return traced;
}

Request with_sizes(Request request, sizes::Substitution substitute) {
  for (Buffer& buffer : request.signature.buffers) {
    buffer.shape = substitute(std::move(buffer.shape));
    buffer.strides = substitute(std::move(buffer.strides));
  }
  request.graph = request.graph.with_sizes(std::move(substitute));
  return request;
}

Request with_examples(const Request& request, const Shape& numbers) {
  if (numbers == request.numbers) return request;
  const sizes::GuardScope unused;
  Request resized = with_sizes(request, sizes::Substitution::with_examples(numbers));
  resized.numbers = numbers;
  return resized;
}

}  // namespace postlude::runtime
