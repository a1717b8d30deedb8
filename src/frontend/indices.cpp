#include "frontend/indices.hpp"

#include "frontend/dimensions.hpp"
#include "frontend/pointwise.hpp"

namespace postlude {
namespace {

using namespace ir;
using frontend::Trace;

// Whether a node is known to be the same all along its dimensions `first` to `end`.
bool is_uniform(const Graph& graph, NodeId id, int first, int end) {
  const auto count = [](const Sizes& shape, int from, int to) {
    return element_count({shape.begin() + from, shape.begin() + to});
  };
  while (count(graph[id].shape, first, end) != 1) {
    const Node& node = graph[id];
    if (node.operands.size() != 1 || !(node.is_layout() || node.is_elementwise())) return false;
    const Sizes& source = graph[id = node.operands[0]].shape;
    if (node.kind == NodeKind::Permute) {
      if (end > first + 1) return false;
      first = node.dims[first];
      end = first + 1;
    } else if (node.kind == NodeKind::Reshape) {
      const Size outer = count(node.shape, 0, first);
      const Size inner = count(node.shape, end, length(node.shape));
      for (first = 0; first < length(source) && count(source, 0, first) != outer;) ++first;
      for (end = length(source); end > first && count(source, end, length(source)) != inner;) --end;
      if (end == first) return false;
    }
  }
  return true;
}

// An index that is out of range fails the call, and becomes -1 so that it touches no memory meanwhile. It is checked
// as a line, so that scatters of different ranks by one index have the same node, and share its sort.
Value checked(const Value& indices, const Size& extent) {
  const Value line = reshape(indices, squeezed(shape_of(indices)));
  const Value is_inside = frontend::check(Fault::Index, (line >= 0) & (line < extent), line);
  return reshape(where(is_inside, line, -1), shape_of(indices));
}

Value sums_at(const Value& indices, int dim, const Value& terms, const Size& extent) {
  Trace& trace = Trace::current();
  const Value numbers = terms.dtype() == DType::Bool ? frontend::relabel(terms, DType::Int32) : terms;
  const NodeId sums = trace.graph().scatter(trace.node_of(numbers), dim, trace.node_of(indices), extent);
  return frontend::relabel(trace.record(sums), terms.dtype());
}

// Each place gathers from its last writer, which fuses into whatever reads it.
Value assigned(const Value& x, int dim, const Value& indices, const Value& values) {
  Trace& trace = Trace::current();
  Graph& graph = trace.graph();
  const Sizes shape = shape_of(x);
  const Value writers = trace.record(graph.last_writer(trace.node_of(indices), dim, shape[dim]));
  const Value is_written = writers >= 0;
  const NodeId positions = graph.broadcast(trace.node_of(maximum(writers, 0)), shape);
  const Value result = where(is_written, trace.wrap(graph.gather(trace.node_of(values), dim, positions)), x);
  if (!is_floating(x.dtype())) return result;
  // As in PyTorch, every writer gets its place's gradient. That is the gradient of a sum, and is a gather.
  const Value surrogate = where(is_written, 0, x) + sums_at(indices, dim, values, shape[dim]);
  return frontend::composite(frontend::detach(result), {surrogate}, kSurrogateRule);
}

Value put_slices(const Value& x, int dim, const Value& indices, const Value& values, bool adds) {
  Sizes shape = shape_of(x);
  dim = frontend::resolve_dim(dim, length(shape));
  Sizes line(shape.size(), 1);
  shape[dim] = line[dim] = element_count(shape_of(indices));
  if (shape_of(indices).size() > 1 || shape_of(values) != shape) {
    throw ArgumentError(text_of(adds ? "index_add" : "index_copy", " into ", to_string(shape_of(x)),
                                " takes a line of indices and values of shape ", to_string(shape), ", not ",
                                to_string(shape_of(indices)), " and ", to_string(shape_of(values))));
  }
  return frontend::scatter(x, dim, reshape(indices, line), values, adds);
}

}  // namespace

Value frontend::compact_indices(const Value& indices, int dim) {
  if (!is_integer(indices.dtype()))
    throw ArgumentError(text_of("indices must be integers, not ", name_of(indices.dtype())));
  Trace& trace = Trace::current();
  Graph& graph = trace.graph();
  const NodeId whole = trace.node_of(indices);
  const Sizes shape = shape_of(indices);
  NodeId compact = whole;
  for (int other = 0; other < length(shape) && element_count(shape) > 0; ++other) {
    if (other != dim && is_uniform(graph, whole, other, other + 1)) compact = graph.slice(compact, other, 0, 1, 1);
  }
  return trace.wrap(graph.relabel(compact, DType::Int64));
}

Value frontend::scatter(const Value& x, int dim, const Value& indices, const Value& values, bool accumulates) {
  const Sizes shape = shape_of(x);
  dim = resolve_dim(dim, length(shape));
  if (values.dtype() != x.dtype())
    throw ArgumentError(
        text_of("cannot scatter ", name_of(values.dtype()), " into ", name_of(x.dtype()), "; cast one of them"));
  const Sizes given = shape_of(indices);
  bool fits = given.size() == shape.size();
  for (int other = 0; fits && other < length(shape); ++other)
    fits = other == dim || given[other] == 1 || given[other] == shape[other];
  if (!fits)
    throw ArgumentError(text_of("cannot scatter into ", to_string(shape), " with indices of shape ", to_string(given)));
  Sizes term_shape = shape;
  term_shape[dim] = given[dim];
  const Value terms = expand(values, term_shape);
  const Value compact = compact_indices(indices, dim);
  if (element_count(term_shape) == 0) return x;
  if (shape[dim] == 0)
    throw ArgumentError(text_of("no index is within dimension ", dim, " of ", to_string(shape), ", which is empty"));
  const Value safe = checked(compact, shape[dim]);
  return accumulates ? x + sums_at(safe, dim, terms, shape[dim]) : assigned(x, dim, safe, terms);
}

Value index_add(const Value& x, int dim, const Value& indices, const Value& values) {
  return put_slices(x, dim, indices, values, true);
}

Value index_copy(const Value& x, int dim, const Value& indices, const Value& values) {
  return put_slices(x, dim, indices, values, false);
}

}  // namespace postlude
