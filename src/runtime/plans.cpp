#include "runtime/plans.hpp"

#include "support/fork_safety.hpp"

namespace postlude::runtime {
namespace {

constexpr int kMostPlans = 256;

Shape values_in(const std::vector<sizes::Evaluator::Slot>& slots, const Shape& values) {
  Shape found(slots.size());
  std::ranges::transform(slots, found.begin(), [&](sizes::Evaluator::Slot slot) { return values[slot]; });
  return found;
}

}  // namespace

Plans::Plans(Traced traced) : traced_(std::move(traced)) {
  for (int at = 0; at < length(traced_.pattern); ++at) {
    if (const std::optional<Size>& size = traced_.pattern[at]) evaluator_.require_number(at, *size);
  }
  for (const sizes::Guard& guard : traced_.guards) evaluator_.require(guard);
  for (const ir::Buffer& buffer : request().signature.buffers)
    slots_.push_back({evaluator_.add(buffer.shape), evaluator_.add(buffer.strides)});
  // A count or a number that overflows fails as a guard does, so the function is traced again at those sizes.
  for (const ir::NodeId id : request().graph.canonical_order(request().graph.results()))
    evaluator_.add(Sizes{ir::element_count(request().graph[id].shape), request().graph[id].size});
}

std::optional<std::vector<TensorSpec>> Plans::results_at(std::span<const int64_t> numbers) const {
  const std::optional<Shape> values = evaluator_.run(numbers);
  if (!values) return std::nullopt;
  const ir::Signature& signature = request().signature;
  std::vector<TensorSpec> results;
  for (ir::BufferId id = signature.result(0); id < length(signature.buffers); ++id)
    results.push_back({signature.buffers[id].dtype, values_in(slots_[id].shape, *values)});
  return results;
}

ir::Signature Plans::signature_at(std::span<const int64_t> numbers) const {
  const Shape values = evaluator_.run(numbers).value();
  ir::Signature signature = request().signature;
  for (ir::BufferId id = 0; id < length(signature.buffers); ++id) {
    signature.buffers[id].shape = values_in(slots_[id].shape, values);
    signature.buffers[id].strides = values_in(slots_[id].strides, values);
  }
  return signature;
}

void Plans::note_differences(std::span<const int64_t> numbers, Positions& varying) const {
  sizes::Substitution at_call = sizes::Substitution::with_constants({numbers.begin(), numbers.end()});
  for (int at = 0; at < length(traced_.pattern); ++at) {
    const std::optional<Size>& size = traced_.pattern[at];
    if (size && at_call(*size) != numbers[at]) varying.insert(at);
  }
}

Compiled Plans::compile(const Shape& numbers, const Aliases& aliases, int multiprocessors, const SampleCall& call) {
  const std::shared_ptr<const Entries> known = [&] {
    const std::lock_guard lock(memo_mutex());
    return entries_;
  }();
  sizes::Choices choices;
  for (const auto& entry : *known) {
    if (entry->aliases != aliases || entry->multiprocessors != multiprocessors) continue;
    if (std::optional<Compiled> compiled = entry->loaded.at(numbers, choices)) return std::move(*compiled);
  }

  Request wanted = request_at(numbers);
  wanted.signature.aliases = aliases;
  wanted.multiprocessors = multiprocessors;
  const auto fresh = std::make_shared<const Entry>(Entry{aliases, multiprocessors, load(wanted, call)});
  if (!fresh->loaded.provisional) {
    const std::lock_guard lock(memo_mutex());
    const auto more =
        std::make_shared<Entries>(entries_->end() - std::min(length(*entries_), kMostPlans - 1), entries_->end());
    more->push_back(fresh);
    entries_ = more;
  }
  return fresh->loaded.at_examples(numbers);
}

}  // namespace postlude::runtime
