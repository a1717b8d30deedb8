#include "export/chunking.hpp"

#include "export/totals.hpp"
#include "runtime/views.hpp"

namespace postlude::exporting {

using namespace ir;
using native::Binding;

class Chunking::Builder {
 public:
  Builder(const Chunking& chunking, int pass, int64_t rows, int64_t all_rows)
      : chunking_(chunking),
        scalable_(chunking.scalable_),
        source_(chunking.graph_),
        pass_(pass),
        rows_(rows),
        all_rows_(all_rows),
        translated_(source_.node_count()) {}

  Step run() {
    const runtime::Request& whole = scalable_.request;
    for (BufferId id = 0; id < whole.signature.result(0); ++id) inputs_.push_back(parameter(id));
    m_ = argument(runtime::number_buffer("m", DType::Int64), {Binding::Kind::Rows});
    first_row_ = argument(runtime::number_buffer("first row", DType::Int64), {Binding::Kind::FirstRow});
    for (const NodeId id : chunking_.order_) {
      if (chunking_.passes_before_[id] == pass_ + 1 && scalable_.is_total(id)) extend(id);
      if (chunking_.passes_before_[id] <= pass_ && !(is_finish() && scalable_.places[id]))
        translated_[id] = translate(id);
    }

    Step step{{{}, {{}, length(inputs_)}, whole.device, whole.options, whole.switches}, {}};
    // Rows are written in the last pass, so that one that is updated in place has been read for the last time.
    for (int i = 0; i < length(source_.results()); ++i) {
      const NodeId id = source_.results()[i];
      if (pass_ != chunking_.pass_count_ - (scalable_.places[id] ? 1 : 0)) continue;
      for (const auto& [shared, result] : whole.signature.aliases) {
        if (result == whole.signature.result(i))
          step.request.signature.aliases.emplace_back(shared, length(inputs_) + length(outputs_));
      }
      outputs_.push_back(parameter(whole.signature.result(i)));
      results_.push_back(translated_[id]);
    }
    graph_.set_results(results_);
    step.request.graph = std::move(graph_);
    for (const auto* bound : {&inputs_, &outputs_}) {
      for (const auto& [buffer, binding] : *bound) {
        step.request.signature.buffers.push_back(buffer);
        step.bindings.push_back(binding);
      }
    }
    return step;
  }

 private:
  using Bound = std::pair<Buffer, Binding>;

  bool is_finish() const { return pass_ == chunking_.pass_count_; }

  Bound parameter(BufferId id) const {
    const Buffer& example = scalable_.parameters[id].example;
    const std::optional<RowPlace>& place = scalable_.buffer_places[id];
    const int64_t row_bytes = place ? example.strides[place->dim] * place->inner * bytes_of(example.dtype) : 0;
    return {scalable_.buffer_of(id, rows_, all_rows_), {Binding::Kind::Parameter, id, row_bytes}};
  }

  NodeId argument(const Buffer& buffer, Binding binding) {
    inputs_.emplace_back(buffer, binding);
    return graph_.argument(length(inputs_) - 1, buffer.dtype, buffer.shape);
  }

  std::vector<Bound> total(NodeId id, Binding::Kind copy) const {
    const Node& node = source_[id];
    std::vector<Bound> values;
    for (const DType dtype : total_dtypes(node, source_[node.operands[0]].dtype)) {
      values.emplace_back(Buffer{text_of("total of %", id), dtype, node.shape, contiguous_strides(node.shape)},
                          Binding{copy, chunking_.offsets_.at(id)[values.size()]});
    }
    return values;
  }

  NodeId integer(int64_t value) { return graph_.constant(Scalar::of_integer(value), DType::Int64); }
  NodeId times(NodeId count, int64_t factor) { return graph_.pointwise(Op::Mul, {count, integer(factor)}); }

  void extend(NodeId id) {
    const Node& node = source_[id];
    Total old;
    for (const auto& [buffer, binding] : total(id, Binding::Kind::OldTotal)) old.push_back(argument(buffer, binding));
    int64_t terms_in_a_row = 1;
    for (const int dim : node.dims) terms_in_a_row *= scalable_.shape_of(node.operands[0], 1)[dim];
    std::ranges::copy(extend_total(graph_, node, old, times(first_row_, terms_in_a_row), translated_[node.operands[0]]),
                      std::back_inserter(results_));
    std::ranges::copy(total(id, Binding::Kind::NewTotal), std::back_inserter(outputs_));
  }

  NodeId finished_total(NodeId id) {
    const Node& node = source_[id];
    const auto [buffer, binding] = total(id, Binding::Kind::FinishedTotal).back();
    NodeId value = argument(buffer, binding);
    if (const std::optional<Scalar> empty = empty_total(node); empty && is_finish()) {
      const NodeId no_rows = graph_.broadcast(graph_.pointwise(Op::Eq, {m_, integer(0)}), node.shape);
      value = graph_.pointwise(Op::Where, {no_rows, graph_.constant(*empty, buffer.dtype, node.shape), value});
    }
    return graph_.relabel(value, node.dtype);
  }

  NodeId translate(NodeId id) {
    if (scalable_.is_total(id)) return finished_total(id);
    Node node = source_[id];
    node.shape = scalable_.shape_of(id, rows_);
    if (const auto found = scalable_.counts.find(id); found != scalable_.counts.end()) {
      const NodeId count = graph_.pointwise(Op::Add, {times(m_, found->second.slope), integer(found->second.base)});
      return graph_.broadcast(graph_.relabel(count, node.dtype), node.shape);
    }
    for (NodeId& operand : node.operands) operand = translated_[operand];
    const NodeId own = graph_.add(node);
    const std::optional<RowPlace>& place = scalable_.places[id];
    if (node.kind != NodeKind::Iota || !place) return own;
    return graph_.pointwise(Op::Add, {own, graph_.broadcast(times(first_row_, place->inner), node.shape)});
  }

  const Chunking& chunking_;
  const Scalable& scalable_;
  const Graph& source_;
  int pass_;
  int64_t rows_;
  int64_t all_rows_;
  Graph graph_;
  std::vector<NodeId> translated_;
  std::vector<NodeId> results_;
  std::vector<Bound> inputs_;
  std::vector<Bound> outputs_;
  NodeId m_ = 0;
  NodeId first_row_ = 0;
};

Chunking::Chunking(const Scalable& scalable)
    : scalable_(scalable),
      graph_(scalable.request.graph),
      order_(graph_.canonical_order(graph_.results())),
      passes_before_(graph_.node_count()) {
  for (const NodeId id : order_) {
    const Node& node = graph_[id];
    const std::optional<RowPlace>& place = scalable.places[id];
    for (const NodeId operand : node.operands)
      passes_before_[id] = std::max(passes_before_[id], passes_before_[operand]);
    if (scalable.is_total(id)) add_total(id);
    pass_count_ = std::max(pass_count_, passes_before_[id] + (place ? 1 : 0));
    if (node.kind == NodeKind::Iota && place && node.shape[0] != scalable.m * place->inner)
      throw FixedRows{"it numbers the rows of several batches in one run"};
  }
}

void Chunking::add_total(NodeId id) {
  constexpr int64_t kAlignment = 256;
  const Node& node = graph_[id];
  const Node& terms = graph_[node.operands[0]];
  if (node.reduction == Reduction::ArgMax || node.reduction == Reduction::ArgMin) {
    const RowPlace place = scalable_.places[node.operands[0]].value();
    int64_t outer = 1;
    for (const int dim : node.dims) outer *= dim <= place.dim ? terms.shape[dim] : 1;
    if (outer != scalable_.m * place.inner)
      throw FixedRows{
          text_of("its ", name_of(node.reduction), " counts positions through the rows of several batches")};
  }
  ++passes_before_[id];
  for (const DType dtype : total_dtypes(node, terms.dtype)) {
    offsets_[id].push_back(totals_bytes_);
    totals_bytes_ += round_up(element_count(node.shape) * bytes_of(dtype), kAlignment);
  }
}

bool Chunking::needs_finish() const {
  return std::ranges::any_of(graph_.results(), [&](NodeId id) { return !scalable_.places[id]; });
}

Step Chunking::step(int pass, int64_t rows, int64_t all_rows) const {
  return Builder(*this, pass, rows, all_rows).run();
}

}  // namespace postlude::exporting
