#include <limits>
#include <numeric>

#include "frontend/dimensions.hpp"
#include "frontend/indices.hpp"
#include "frontend/pointwise.hpp"
#include "frontend/promotion.hpp"
#include "frontend/trace.hpp"

namespace postlude {

using frontend::resolve_dim;
using frontend::Trace;
using ir::to_string;

namespace {

// `indices` has the rank of `x`, and broadcasts to `shape`. Kernels read only at clamped indices, so a bad one
// is reported without any memory outside `x` being touched.
Value guarded_gather(const Value& x, int dim, const Value& indices, const Sizes& shape) {
  const Value wide = frontend::compact_indices(indices, dim);
  const double fill = ir::is_floating(x.dtype()) ? std::numeric_limits<double>::quiet_NaN() : 0;
  const Size extent = shape_of(x)[dim];
  if (extent == 0 && ir::element_count(shape) > 0)
    throw ArgumentError(
        text_of("no index is within dimension ", dim, " of ", to_string(shape_of(x)), ", which is empty"));
  if (extent == 0) return frontend::full(shape, fill, x.dtype());
  Trace& trace = Trace::current();
  ir::Graph& graph = trace.graph();
  const Value clamped = minimum(maximum(wide, 0), trace.wrap(graph.size(extent - 1)));
  const Value found = trace.record(graph.gather(trace.node_of(x), dim, graph.broadcast(trace.node_of(clamped), shape)));
  return where(frontend::check(ir::Fault::Index, clamped == wide, wide), found, Value(fill).to(x.dtype()));
}

}  // namespace

Value reshape(const Value& x, Sizes shape) {
  const Size count = ir::element_count(shape_of(x));
  const auto mismatch = [&, asked = shape] {
    return ArgumentError(text_of("cannot reshape ", to_string(shape_of(x)), " to ", to_string(asked)));
  };
  if (const auto unknown = std::ranges::find(shape, -1); unknown != shape.end()) {
    *unknown = 1;
    if (ir::element_count(shape) <= 0) throw mismatch();
    *unknown = count / ir::element_count(shape);
  }
  if (std::ranges::any_of(shape, [](const Size& extent) { return extent < 0; }) || ir::element_count(shape) != count)
    throw mismatch();
  Trace& trace = Trace::current();
  return trace.record(trace.graph().reshape(trace.node_of(x), shape));
}

Value permute(const Value& x, Dims dims) {
  const int rank = length(shape_of(x));
  if (length(dims) != rank)
    throw ArgumentError(text_of("a permutation of rank ", rank, " cannot have ", dims.size(), " dimensions"));
  dims = frontend::resolve_dims(dims, rank);
  Trace& trace = Trace::current();
  return trace.record(trace.graph().permute(trace.node_of(x), dims));
}

Value transpose(const Value& x, int first, int second) {
  Dims dims(shape_of(x).size());
  std::iota(dims.begin(), dims.end(), 0);
  std::swap(dims[resolve_dim(first, length(dims))], dims[resolve_dim(second, length(dims))]);
  return permute(x, dims);
}

Value expand(const Value& x, Sizes shape) {
  const Sizes source = shape_of(x);
  const int added = length(shape) - length(source);
  bool fits = added >= 0;
  for (int dim = 0; fits && dim < length(shape); ++dim) {
    if (dim >= added && shape[dim] == -1) shape[dim] = source[dim - added];
    fits = shape[dim] >= 0 && (dim < added || source[dim - added] == 1 || source[dim - added] == shape[dim]);
  }
  if (!fits) throw ArgumentError(text_of("cannot expand ", to_string(source), " to ", to_string(shape)));
  Trace& trace = Trace::current();
  return trace.record(trace.graph().broadcast(trace.node_of(x), shape));
}

Value slice(const Value& x, int dim, const Size& start, const Size& stop, int64_t step) {
  if (step == 0) throw ArgumentError("a slice's step cannot be zero");
  dim = resolve_dim(dim, length(shape_of(x)));
  const Size extent = shape_of(x)[dim];
  const Size first = frontend::resolve_bound(start, extent, step);
  const Size count = std::max<Size>(0, ceil_div(frontend::resolve_bound(stop, extent, step) - first, step));
  Trace& trace = Trace::current();
  return trace.record(trace.graph().slice(trace.node_of(x), dim, first, count, step));
}

std::vector<Value> split(const Value& x, const Sizes& extents, int dim) {
  const Size extent = shape_of(x)[resolve_dim(dim, length(shape_of(x)))];
  std::vector<Value> pieces;
  Size start = 0;
  for (const Size& piece : extents) {
    if (piece < 0 || piece > extent - start) break;
    pieces.push_back(slice(x, dim, start, start + piece));
    start += piece;
  }
  if (pieces.size() != extents.size() || start != extent) {
    throw ArgumentError(text_of("cannot split an extent of ", extent.example(), " into ", to_string(extents)));
  }
  return pieces;
}

std::vector<Value> chunk(const Value& x, int count, int dim) {
  if (count < 1) throw ArgumentError(text_of("cannot make ", count, " chunks"));
  const Size extent = shape_of(x)[resolve_dim(dim, length(shape_of(x)))];
  if (extent == 0) return split(x, Sizes(count, 0), dim);
  const Size each = ceil_div(extent, count);
  Sizes extents((extent / each).value(), each);
  if (const Size rest = extent - length(extents) * each; rest != 0) extents.push_back(rest);
  return split(x, extents, dim);
}

Value cat(const std::vector<Value>& pieces, int dim) {
  if (pieces.empty()) throw ArgumentError("there is nothing to concatenate");
  if (length(pieces) > ir::kMaxChunks)
    throw UnsupportedError(
        text_of("a concatenation of ", pieces.size(), " is past the limit of ", ir::kMaxChunks, " pieces"));
  Sizes expected = shape_of(pieces[0]);
  dim = resolve_dim(dim, length(expected));
  const DType dtype = frontend::common_dtype(pieces);
  Trace& trace = Trace::current();
  std::vector<ir::NodeId> nodes;
  int64_t extent = 0;
  for (const Value& piece : pieces) {
    const Sizes shape = shape_of(piece);
    if (shape.size() == expected.size()) expected[dim] = shape[dim];
    if (shape != expected) {
      throw ArgumentError(text_of("cannot concatenate ", to_string(shape_of(pieces[0])), " and ", to_string(shape),
                                  " along dimension ", dim));
    }
    if (__builtin_add_overflow(extent, shape[dim].example(), &extent))
      throw ArgumentError("the concatenation has more elements than 64-bit offsets can address");
    nodes.push_back(trace.graph().relabel(trace.node_of(piece), dtype));
  }
  return trace.record(trace.graph().concatenate(nodes, dim));
}

Value stack(const std::vector<Value>& pieces, int dim) {
  std::vector<Value> layers;
  layers.reserve(pieces.size());
  for (const Value& piece : pieces) layers.push_back(frontend::unsqueeze(piece, dim));
  return cat(layers, dim);
}

Value repeat_interleave(const Value& x, const Size& repeats, int dim) {
  if (repeats < 0) throw ArgumentError(text_of("an element cannot be repeated ", repeats, " times"));
  Sizes shape = shape_of(x);
  dim = resolve_dim(dim, length(shape));
  Sizes spread = shape;
  spread.insert(spread.begin() + dim + 1, repeats);
  const Value copies = expand(frontend::unsqueeze(x, dim + 1), spread);
  shape[dim] *= repeats;
  return reshape(copies, shape);
}

Value pad(const Value& x, const Sizes& amounts, const Value& fill) {
  const Sizes shape = shape_of(x);
  const auto refusal = [&] {
    return ArgumentError(text_of("cannot pad ", to_string(shape), " by ", to_string(amounts)));
  };
  if (amounts.size() % 2 != 0 || amounts.size() > 2 * shape.size()) throw refusal();
  Value padded = x;
  for (int i = 0; i < length(amounts); i += 2) {
    const int dim = length(shape) - 1 - i / 2;
    const auto margin = [&](const Size& amount) {
      if (amount < -shape[dim]) throw refusal();
      Sizes extents = shape_of(padded);
      extents[dim] = std::max<Size>(amount, 0);
      return frontend::full(extents, fill, x.dtype());
    };
    const Value before = margin(amounts[i]);
    const Value after = margin(amounts[i + 1]);
    const Size start = -std::min<Size>(amounts[i], 0);
    const Size stop = shape[dim] + std::min<Size>(amounts[i + 1], 0);
    if (start > stop) throw refusal();
    padded = cat({before, slice(padded, dim, start, stop), after}, dim);
  }
  return padded;
}

Value arange(const Size& count) {
  if (count < 0) throw ArgumentError(text_of("arange cannot have ", count, " elements"));
  Trace& trace = Trace::current();
  return trace.record(trace.graph().add({ir::NodeKind::Iota, DType::Int64, {count}}));
}

Value gather(const Value& x, int dim, const Value& indices) {
  const Sizes shape = shape_of(indices);
  const Sizes source = shape_of(x);
  dim = resolve_dim(dim, length(source));
  Value used = x;
  for (int other = 0; other < length(source); ++other) {
    if (shape.size() != source.size() || (other != dim && shape[other] > source[other])) {
      throw ArgumentError(
          text_of("cannot gather from ", to_string(source), " with indices of shape ", to_string(shape)));
    }
    if (other != dim && shape[other] < source[other]) used = slice(used, other, 0, shape[other]);
  }
  // A top-k's positions need no check, and lowering can then see where they come from.
  Trace& trace = Trace::current();
  ir::Graph& graph = trace.graph();
  const ir::Node& chosen = graph[trace.node_of(indices)];
  if (chosen.kind == ir::NodeKind::TopK && chosen.dims[0] == dim && graph[chosen.operands[0]].shape == shape_of(used))
    return trace.record(graph.gather(trace.node_of(used), dim, trace.node_of(indices)));
  return guarded_gather(used, dim, indices, shape);
}

Value index_select(const Value& x, int dim, const Value& indices) {
  Sizes shape = shape_of(x);
  dim = resolve_dim(dim, length(shape));
  const Sizes index_shape = shape_of(indices);
  Sizes line(shape.size(), 1);
  shape[dim] = line[dim] = ir::element_count(index_shape);
  const Value selected = guarded_gather(x, dim, reshape(indices, line), shape);
  shape.insert(shape.erase(shape.begin() + dim), index_shape.begin(), index_shape.end());
  return reshape(selected, shape);
}

}  // namespace postlude
