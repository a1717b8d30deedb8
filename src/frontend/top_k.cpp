#include <limits>

#include "frontend/dimensions.hpp"
#include "frontend/pointwise.hpp"

namespace postlude {

std::pair<Value, Value> topk(const Value& x, const Size& k, int dim, bool largest) {
  // Kernels hold a position as an int32, with a margin that lets them step past the last.
  constexpr int64_t kLongestLine = std::numeric_limits<std::int32_t>::max() - (1 << 20);
  const Sizes shape = shape_of(x);
  dim = frontend::resolve_dim(dim, std::max(length(shape), 1));
  const Size extent = shape.empty() ? 1 : shape[dim];
  if (k < 0 || k > extent) {
    throw ArgumentError(
        text_of("selected index k out of range: topk cannot take ", k.example(), " of ", extent.example(), " values"));
  }
  if (extent > kLongestLine)
    throw UnsupportedError(text_of("topk of ", extent.example(), " values is past the limit of ", kLongestLine));

  frontend::Trace& trace = frontend::Trace::current();
  ir::Graph& graph = trace.graph();
  // As in PyTorch, a 0-d tensor is its own top-k.
  if (shape.empty()) return {x, trace.record(graph.constant({}, DType::Int64))};
  const ir::NodeId numbers = trace.node_of(x.dtype() == DType::Bool ? frontend::relabel(x, DType::Int32) : x);
  const ir::NodeId positions = graph.top_k(numbers, dim, k, largest);
  return {frontend::relabel(trace.wrap(graph.gather(numbers, dim, positions)), x.dtype()), trace.record(positions)};
}

}  // namespace postlude
