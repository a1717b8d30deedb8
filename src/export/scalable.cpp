#include "export/scalable.hpp"

#include <cmath>
#include <numeric>

#include "frontend/size_uses.hpp"
#include "ir/print.hpp"
#include "postlude/error.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::exporting {
namespace {

using namespace ir;
using native::kSampleRows;

// Beside the large samples, it finds a function that treats small calls differently.
constexpr int64_t kFewRows = 2;
// Nothing shows what C++ does with a shape, so such a function is traced at every M up to this, and takes no more.
constexpr int64_t kMostRowsTraced = 1 << 17;

// A tensor's rows must be equally far apart, and whatever lies outside them must move out as they grow.
void scale(Parameter& parameter, RowPlace place, int64_t m) {
  const Buffer& buffer = parameter.example;
  if (buffer.shape[place.dim] != m * place.inner)
    throw FixedRows{text_of("one dimension of ", buffer.name, " holds the rows of several batches")};
  parameter.shape[place.dim] = {0, place.inner};
  const int64_t step = std::abs(buffer.strides[place.dim]);
  for (int dim = 0; dim < length(buffer.shape); ++dim) {
    if (step == 0 || buffer.shape[dim] <= 1 || std::abs(buffer.strides[dim]) <= step) continue;
    if (buffer.strides[dim] % m != 0)
      throw FixedRows{
          text_of(buffer.name, " has strides ", to_string(buffer.strides), ", which are not multiples of M")};
    parameter.strides[dim] = {0, buffer.strides[dim] / m};
  }
}

void place_buffers(Scalable& scalable, const detail::Exportable& exportable) {
  const Graph& graph = scalable.request.graph;
  const Signature& signature = scalable.request.signature;
  auto& places = scalable.buffer_places;
  places.resize(signature.buffers.size());
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (graph[id].kind == NodeKind::Argument) places[graph[id].index] = scalable.places[id];
  }
  for (int i = 0; i < length(graph.results()); ++i) places[signature.result(i)] = scalable.places[graph.results()[i]];
  for (const auto& [argument, result] : signature.aliases) {
    if (places[argument] != places[result])
      throw FixedRows{text_of(signature.buffers[argument].name, " is updated in place by a result with other rows")};
  }
  for (BufferId id = 0; id < length(places); ++id) {
    if (!places[id]) continue;
    if (exportable.constants.contains(id)) throw FixedRows{"it makes an array of its own with an entry for each row"};
    scale(scalable.parameters[id], *places[id], scalable.m);
  }
}

std::vector<Buffer> buffers_at(const Scalable& scalable, int64_t m) {
  std::vector<Buffer> buffers;
  buffers.reserve(scalable.parameters.size());
  for (BufferId id = 0; id < length(scalable.parameters); ++id) buffers.push_back(scalable.buffer_of(id, m, m));
  return buffers;
}

// Two traces are compared node by node, and only one of them may have been made with gradients in mind.
Graph without_gradient_marks(const Graph& graph) { return transforms::canonicalise(transforms::drop_detaches(graph)); }

Graph trace_at(const Scalable& scalable, const detail::Exportable& exportable, int64_t m) {
  try {
    Graph graph = without_gradient_marks(exportable.retrace(buffers_at(scalable, m)));
    if (graph.node_count() == scalable.request.graph.node_count() &&
        graph.results() == scalable.request.graph.results())
      return graph;
  } catch (const Error& error) {
    throw FixedRows{text_of("at M = ", m, " it fails: ", error.what())};
  }
  throw FixedRows{text_of("it does other operations at M = ", m)};
}

std::optional<int64_t> whole_value(const Node& node) {
  if (!is_floating(node.dtype)) return node.value.integer();
  const double value = node.value.real();
  return std::abs(value) < 0x1p53 && value == std::trunc(value) ? std::optional(static_cast<int64_t>(value))
                                                                : std::nullopt;
}

FixedRows derives_a_number() {
  return {"it derives a number from M other than by adding and multiplying whole numbers"};
}

void find_counts(Scalable& scalable, const Graph& first, const Graph& second) {
  for (const NodeId id : first.canonical_order(first.results())) {
    if (first[id].value == second[id].value) continue;
    const std::optional<int64_t> low = whole_value(first[id]);
    const std::optional<int64_t> high = whole_value(second[id]);
    const std::optional<Linear> count = low && high ? Linear::through(*low, *high) : std::nullopt;
    if (!count) throw derives_a_number();
    scalable.counts[id] = *count;
  }
}

void require_prediction(const Scalable& scalable, const Graph& traced, int64_t m) {
  const Graph& example = scalable.request.graph;
  for (const NodeId id : example.canonical_order(example.results())) {
    Node predicted = example[id];
    predicted.shape = scalable.shape_of(id, m);
    if (const auto count = scalable.counts.find(id); count != scalable.counts.end()) {
      if (whole_value(traced[id]) != count->second.at(m)) throw derives_a_number();
      predicted.value = traced[id].value;
    }
    if (predicted != traced[id])
      throw FixedRows{text_of("its ", describe(example[id]), " changes in some other way at M = ", m)};
  }
}

// Gives equal numbers to equal computations. Node ids cannot serve, since two nodes become one wherever M happens to
// equal another size or constant. Below two rows a broadcast or a reshape may do nothing and vanish, so those are left
// out.
class Numbering {
 public:
  explicit Numbering(int64_t m) : has_layouts_(m >= kFewRows) {}

  std::vector<NodeId> results_of(const Graph& graph, const std::function<Node(NodeId)>& node_at) {
    std::vector<NodeId> numbers(graph.node_count());
    for (const NodeId id : graph.canonical_order(graph.results())) {
      Node node = node_at(id);
      for (NodeId& operand : node.operands) operand = numbers[operand];
      const bool vanishes = !has_layouts_ && (node.kind == NodeKind::Broadcast || node.kind == NodeKind::Reshape);
      numbers[id] = vanishes ? node.operands[0] : known_.try_emplace(std::move(node), length(known_)).first->second;
    }
    std::vector<NodeId> results = graph.results();
    for (NodeId& result : results) result = numbers[result];
    return results;
  }

 private:
  bool has_layouts_;
  std::map<Node, NodeId> known_;
};

bool holds_at(const Scalable& scalable, const detail::Exportable& exportable, int64_t m) {
  const auto predicted = [&](NodeId id) {
    Node node = scalable.request.graph[id];
    node.shape = scalable.shape_of(id, m);
    if (const auto count = scalable.counts.find(id); count != scalable.counts.end())
      node.value = scalar_of(static_cast<double>(count->second.at(m)), node.dtype);
    return node;
  };
  try {
    const Graph traced = without_gradient_marks(exportable.retrace(buffers_at(scalable, m)));
    Numbering numbering(m);
    return numbering.results_of(scalable.request.graph, predicted) ==
           numbering.results_of(traced, [&](NodeId id) { return traced[id]; });
  } catch (const Error&) {
    return false;
  }
}

void trace_every_m(Scalable& scalable, const detail::Exportable& exportable) {
  scalable.most_rows = std::max(kMostRowsTraced, scalable.m);
  for (int64_t m = 0; m <= scalable.most_rows; ++m) {
    if (holds_at(scalable, exportable, m)) continue;
    if (m >= kFewRows) throw FixedRows{text_of("it does other operations at M = ", m)};
    scalable.fewest_rows = m + 1;
  }
}

// The samples agree, but a branch on M, or a remainder of it, may still differ between them.
void rule_out_hidden_uses(Scalable& scalable, const detail::Exportable& exportable) {
  const auto uses_at = [&](int64_t m) {
    const frontend::SizeUses uses;
    trace_at(scalable, exportable, m);
    return std::pair(uses.shapes, uses.operands);
  };
  const auto [shapes, operands] = uses_at(kSampleRows[0]);
  const auto [other_shapes, other_operands] = uses_at(kSampleRows[1]);
  if (!std::ranges::equal(operands, other_operands, {}, Scalar::of_real, Scalar::of_real)) throw derives_a_number();
  if (shapes != other_shapes) trace_every_m(scalable, exportable);
  if (!exportable.find_hidden_use) return;
  std::string use = exportable.find_hidden_use(buffers_at(scalable, kFewRows), buffers_at(scalable, kSampleRows[0]));
  if (!use.empty()) throw FixedRows{std::move(use)};
}

}  // namespace

Shape Scalable::shape_of(NodeId id, int64_t rows) const {
  Shape shape = request.graph[id].shape;
  if (const std::optional<RowPlace>& place = places[id]) shape[place->dim] = shape[place->dim] / m * rows;
  return shape;
}

Buffer Scalable::buffer_of(BufferId id, int64_t rows, int64_t all_rows) const {
  const Parameter& parameter = parameters[id];
  Buffer buffer = parameter.example;
  for (int dim = 0; dim < length(buffer.shape); ++dim) {
    buffer.shape[dim] = parameter.shape[dim].at(rows);
    if (buffer.shape[dim] == 1) {
      buffer.strides[dim] = 1;
      continue;
    }
    buffer.strides[dim] = parameter.strides[dim].at(all_rows);
    // A plan may count only on the alignment that every M gives.
    buffer.alignment =
        static_cast<int>(std::gcd(buffer.alignment, parameter.strides[dim].slope * bytes_of(buffer.dtype)));
  }
  return buffer;
}

runtime::Request Scalable::request_at(int64_t rows) const {
  runtime::Request resized = request;
  for (BufferId id = 0; id < length(parameters); ++id) resized.signature.buffers[id] = buffer_of(id, rows, rows);
  Graph& graph = resized.graph = {};
  std::vector<NodeId> translated(request.graph.node_count());
  for (const NodeId id : request.graph.canonical_order(request.graph.results())) {
    Node node = request.graph[id];
    node.shape = shape_of(id, rows);
    for (NodeId& operand : node.operands) operand = translated[operand];
    const auto count = counts.find(id);
    translated[id] = count == counts.end()
                         ? graph.add(node)
                         : graph.broadcast(graph.relabel(graph.size(count->second.at(rows)), node.dtype), node.shape);
  }
  std::vector<NodeId> results = request.graph.results();
  for (NodeId& result : results) result = translated[result];
  graph.set_results(results);
  return resized;
}

bool Scalable::is_total(NodeId id) const {
  const Node& node = request.graph[id];
  return node.kind == NodeKind::Reduce && places[node.operands[0]] && !places[id];
}

int64_t rows_of(const Signature& signature) {
  const Shape& a = signature.buffers[0].shape;
  return a.size() < 2 ? 1 : a[a.size() - 2];
}

std::vector<Parameter> fixed_parameters(const Signature& signature) {
  const auto fixed = [](const Shape& numbers) {
    std::vector<Linear> all;
    for (const int64_t number : numbers) all.push_back({number});
    return all;
  };
  std::vector<Parameter> parameters;
  parameters.reserve(signature.buffers.size());
  for (const Buffer& buffer : signature.buffers)
    parameters.push_back({buffer, fixed(buffer.shape), fixed(buffer.strides)});
  return parameters;
}

Scalable make_scalable(const detail::Exportable& exportable) {
  runtime::Request request = exportable.request;
  request.graph = without_gradient_marks(request.graph);
  const int64_t m = rows_of(request.signature);
  if (m < 2)
    throw FixedRows{"it takes a first argument of two rows or more to tell which others have one for each row"};
  Scalable scalable{request, m, find_row_places(request.graph), {}, fixed_parameters(request.signature), {}};
  place_buffers(scalable, exportable);
  const Graph first = trace_at(scalable, exportable, kSampleRows[0]);
  const Graph second = trace_at(scalable, exportable, kSampleRows[1]);
  find_counts(scalable, first, second);
  require_prediction(scalable, request.graph, m);
  require_prediction(scalable, first, kSampleRows[0]);
  require_prediction(scalable, second, kSampleRows[1]);
  require_prediction(scalable, trace_at(scalable, exportable, kFewRows), kFewRows);
  rule_out_hidden_uses(scalable, exportable);
  return scalable;
}

}  // namespace postlude::exporting
