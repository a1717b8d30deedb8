#include "reference/interpreter.hpp"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

namespace postlude::reference {
namespace {

using namespace ir;

using Tensor = std::vector<Scalar>;  // row-major

// Reads `source` through strides, which is all that a permute, slice or broadcast does.
Tensor restride(const Tensor& source, const Shape& shape, const Shape& strides, int64_t offset = 0) {
  Tensor result;
  result.reserve(element_count(shape).value());
  for_each_offset(shape, strides, offset, [&](int64_t at) { result.push_back(source[at]); });
  return result;
}

Scalar fold(Op op, DType dtype, Scalar total, const Tensor& items) {
  for (const Scalar item : items) total = evaluate(op, dtype, std::array{total, item});
  return total;
}

Scalar position_of_best(Op better, DType dtype, const Tensor& items) {
  int64_t best = 0;
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    if (is_floating(dtype) && std::isnan(items[i].real())) return Scalar::of_integer(i);
    if (evaluate(better, dtype, std::array{items[i], items[best]}).bits != 0) best = i;
  }
  return Scalar::of_integer(best);
}

double shift_of(const Tensor& items) {
  const double peak = fold(Op::Maximum, DType::Float64, lowest(DType::Float64), items).real();
  return std::isinf(peak) ? 0 : peak;
}

// `weights` and `others` are empty unless the reduction has those operands.
Scalar reduce_items(Reduction reduction, DType dtype, const Tensor& items, const Tensor& weights,
                    const Tensor& others) {
  const auto sum_of = [&](auto term) {
    return std::accumulate(items.begin(), items.end(), 0.0, [&](double sum, Scalar x) { return sum + term(x.real()); });
  };
  switch (reduction) {
    case Reduction::Sum: return fold(Op::Add, dtype, scalar_of(0, dtype), items);
    case Reduction::Product: return fold(Op::Mul, dtype, scalar_of(1, dtype), items);
    case Reduction::Max: return fold(Op::Maximum, dtype, lowest(dtype), items);
    case Reduction::Min: return fold(Op::Minimum, dtype, highest(dtype), items);
    case Reduction::ArgMax: return position_of_best(Op::Gt, dtype, items);
    case Reduction::ArgMin: return position_of_best(Op::Lt, dtype, items);
    case Reduction::LogSumExp:
    case Reduction::ShiftedExpSum: {
      const double shift = shift_of(items);
      const double total = sum_of([&](double x) { return std::exp(x - shift); });
      return Scalar::of_real(reduction == Reduction::LogSumExp ? shift + std::log(total) : total);
    }
    case Reduction::ShiftedDot:
    case Reduction::ShiftedExpDot:
    case Reduction::ShiftedExpMoment: {
      const double shift = shift_of(items);
      const auto term = [&](Scalar x, Scalar weight) {
        const double gap = x.real() - shift;
        if (reduction == Reduction::ShiftedDot) return gap * weight.real();
        const double mass = std::exp(gap) * weight.real();
        return reduction == Reduction::ShiftedExpDot || weight.real() == 0 ? mass : mass * gap;
      };
      return Scalar::of_real(std::inner_product(items.begin(), items.end(), weights.begin(), 0.0, std::plus(), term));
    }
    case Reduction::ShiftedCrossMoment: {
      const double shift = shift_of(items);
      const double other_shift = shift_of(others);
      double total = 0;
      for (int i = 0; i < length(items); ++i)
        total += std::exp(items[i].real() - shift) * weights[i].real() * (others[i].real() - other_shift);
      return Scalar::of_real(total);
    }
    case Reduction::SquaredDeviation: {
      const double mean = sum_of([](double x) { return x; }) / static_cast<double>(items.size());
      return Scalar::of_real(sum_of([&](double x) { return (x - mean) * (x - mean); }));
    }
  }
  return {};
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, const Signature& signature, std::span<const KernelArgument> arguments)
      : graph_(graph), signature_(signature), arguments_(arguments), values_(graph.node_count()) {}

  void run() {
    std::vector<int> uses = graph_.count_uses();
    for (const NodeId id : graph_.canonical_order(graph_.results())) {
      if (element_count(graph_[id].shape).value() > 0) values_[id] = compute(graph_[id]);
      for (const NodeId operand : graph_[id].operands) {
        if (--uses[operand] == 0) values_[operand] = Tensor();
      }
    }
    for (int i = 0; i < length(graph_.results()); ++i) store(signature_.result(i), graph_.results()[i]);
  }

 private:
  std::byte* element(BufferId id, int64_t offset) const {
    return address_in(arguments_[id]) + offset * bytes_of(signature_.buffers[id].dtype);
  }

  Tensor load(BufferId id, DType dtype) const {
    const Buffer& buffer = signature_.buffers[id];
    if (buffer.by_value) return {Scalar{arguments_[id]}};
    Tensor result;
    for_each_offset(buffer.shape.values(), buffer.strides.values(), 0,
                    [&](int64_t at) { result.push_back(read_scalar(element(id, at), dtype)); });
    return result;
  }

  void store(BufferId id, NodeId node) const {
    const Buffer& buffer = signature_.buffers[id];
    auto next = values_[node].begin();
    for_each_offset(buffer.shape.values(), buffer.strides.values(), 0, [&](int64_t at) {
      write_scalar(element(id, at), buffer.dtype, convert(*next++, graph_[node].dtype, buffer.dtype));
    });
  }

  // An operand, rounded to its dtype, as doubles. They hold int8 products and their sums exactly too.
  std::vector<double> operand(NodeId id) const {
    const Node& node = graph_[id];
    std::vector<double> numbers;
    for (const Scalar x : values_[id]) {
      const Scalar rounded = node.kind == NodeKind::Argument ? x : convert(x, node.dtype, node.dtype);
      numbers.push_back(convert(rounded, node.dtype, DType::Float64).real());
    }
    return numbers;
  }

  // For each row, the first group that ends after it, or else the number of groups.
  Shape row_groups(NodeId ends, int64_t rows) const {
    const Tensor& all = values_[ends];
    Shape groups(rows);
    for (int64_t row = 0; row < rows; ++row)
      groups[row] = std::ranges::find_if(all, [&](Scalar end) { return end.integer() > row; }) - all.begin();
    return groups;
  }

  // For each row of a product, where an operand holds what the row needs: a's own row, or all of b's matrix.
  Shape operand_offsets(const Node& product, int side) const {
    const Shape shape = graph_[product.operands[side]].shape.values();
    Shape strides = contiguous_strides(shape).values();
    if (side == 1 && product.kind == NodeKind::GroupedMatMul) {
      Shape offsets = row_groups(product.operands[2], product.shape[0].value());
      for (int64_t& offset : offsets) offset *= strides[0];
      return offsets;
    }
    for (int dim = 0; dim < length(shape); ++dim) {
      if (shape[dim] == 1 || (side == 1 && dim == length(shape) - 2)) strides[dim] = 0;
    }
    Shape offsets;
    for_each_offset(Sizes(product.shape.begin(), product.shape.end() - 1).values(), strides, 0,
                    [&](int64_t at) { offsets.push_back(at); });
    return offsets;
  }

  Tensor multiply(const Node& node) const {
    const std::vector<double> a = operand(node.operands[0]);
    const std::vector<double> b = operand(node.operands[1]);
    const Shape a_offsets = operand_offsets(node, 0);
    const Shape b_offsets = operand_offsets(node, 1);
    const int64_t k_extent = graph_[node.operands[0]].shape.back().value();
    const int64_t width = node.shape.back().value();
    const bool groups_k = node.kind == NodeKind::KGroupedMatMul;
    const Shape k_groups = groups_k ? row_groups(node.operands[2], k_extent) : Shape();
    Tensor result;
    for (int64_t row = 0; row < std::ssize(a_offsets); ++row) {
      // A whole row is summed at once, so that b is read in order. One that is in no group stays zero.
      std::vector<double> sums(width);
      for (int64_t k = 0; k < k_extent && b_offsets[row] < std::ssize(b); ++k) {
        if (groups_k && k_groups[k] != row / node.shape[1].value()) continue;
        const double factor = a[a_offsets[row] + k];
        const double* b_row = &b[b_offsets[row] + k * width];
        for (int64_t n = 0; n < width; ++n) sums[n] += factor * b_row[n];
      }
      for (const double sum : sums) {
        result.push_back(is_floating(node.dtype) ? Scalar::of_real(sum)
                                                 : convert(scalar_of(sum, DType::Int64), DType::Int64, node.dtype));
      }
    }
    return result;
  }

  Tensor reinterpret(const Node& node) const {
    const Node& source = graph_[node.operands[0]];
    // A double would not keep the bits of an argument's NaNs.
    if (source.kind == NodeKind::Argument && !signature_.buffers[source.index].by_value)
      return load(source.index, node.dtype);
    Tensor result = values_[node.operands[0]];
    for (Scalar& x : result) x = bitcast(x, source.dtype, node.dtype);
    return result;
  }

  Tensor apply(const Node& node) const {
    Tensor result(element_count(node.shape).value());
    Tensor operands(node.operands.size());
    const DType dtype = graph_[node.operands.back()].dtype;
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      for (int j = 0; j < length(operands); ++j) operands[j] = values_[node.operands[j]][i];
      result[i] = evaluate(node.op, dtype, operands);
    }
    return result;
  }

  Tensor cast(const Node& node) const {
    const DType from = graph_[node.operands[0]].dtype;
    Tensor result = values_[node.operands[0]];
    const bool only_label = node.kind == NodeKind::Relabel && is_floating(node.dtype);
    if (only_label && compute_dtype(from) == DType::Float32) return result;
    for (Scalar& x : result) x = convert(x, from, only_label ? compute_dtype(node.dtype) : node.dtype);
    return result;
  }

  Tensor move(const Node& node) const {
    const Shape source_shape = graph_[node.operands[0]].shape.values();
    const Shape source_strides = contiguous_strides(source_shape).values();
    Shape strides = source_strides;
    int64_t offset = 0;
    for (int dim = 0; dim < length(strides); ++dim) {
      if (node.kind == NodeKind::Permute) strides[dim] = source_strides[node.dims[dim]];
      if (node.kind == NodeKind::Broadcast && source_shape[dim] == 1) strides[dim] = 0;
    }
    if (node.kind == NodeKind::Slice) {
      offset = node.start.value() * strides[node.dims[0]];
      strides[node.dims[0]] *= node.step;
    }
    return restride(values_[node.operands[0]], node.shape.values(), strides, offset);
  }

  Tensor concatenate(const Node& node) const {
    Tensor result(element_count(node.shape).value());
    const Shape strides = contiguous_strides(node.shape).values();
    int64_t offset = 0;
    for (const NodeId piece : node.operands) {
      auto next = values_[piece].begin();
      for_each_offset(graph_[piece].shape.values(), strides, offset, [&](int64_t at) { result[at] = *next++; });
      offset += graph_[piece].shape[node.dims[0]].value() * strides[node.dims[0]];
    }
    return result;
  }

  Tensor reduce(const Node& node) const {
    const Node& operand = graph_[node.operands[0]];
    const Shape strides = contiguous_strides(operand.shape).values();
    Shape span(strides.size(), 1);
    for (const int dim : node.dims) span[dim] = operand.shape[dim].value();
    Tensor result;
    for_each_offset(node.shape.values(), strides, 0, [&](int64_t at) {
      const auto line = [&](int which) {
        return which < length(node.operands) ? restride(values_[node.operands[which]], span, strides, at) : Tensor();
      };
      result.push_back(reduce_items(node.reduction, operand.dtype, line(0), line(1), line(2)));
    });
    return result;
  }

  Tensor gather(const Node& node) const {
    Shape strides = contiguous_strides(graph_[node.operands[0]].shape).values();
    const int64_t stride = std::exchange(strides[node.dims[0]], 0);
    auto index = values_[node.operands[1]].begin();
    Tensor result;
    for_each_offset(node.shape.values(), strides, 0, [&](int64_t at) {
      result.push_back(values_[node.operands[0]].at(at + index++->integer() * stride));
    });
    return result;
  }

  Tensor top_k(const Node& node) const {
    const Node& operand = graph_[node.operands[0]];
    const int dim = node.dims[0];
    const auto is_greater = [&](Scalar x, Scalar y) {
      if (is_floating(operand.dtype) && std::isnan(x.real())) return !std::isnan(y.real());
      return evaluate(Op::Gt, operand.dtype, std::array{x, y}).bits != 0;
    };
    const int64_t extent = operand.shape[dim].value();
    const int64_t k = node.shape[dim].value();
    const int64_t stride = contiguous_strides(operand.shape)[dim].value();
    Tensor result(element_count(node.shape).value());
    Shape order(extent);
    for (int64_t line = 0; line * k < std::ssize(result); ++line) {
      const int64_t outer = line / stride;
      const int64_t inner = line % stride;
      const Tensor items = restride(values_[node.operands[0]], {extent}, {stride}, outer * extent * stride + inner);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
        return node.reduction == Reduction::Max ? is_greater(items[i], items[j]) : is_greater(items[j], items[i]);
      });
      for (int64_t i = 0; i < k; ++i) result[(outer * k + i) * stride + inner] = Scalar::of_integer(order[i]);
    }
    return result;
  }

  // Calls `visit(position, destination)` for each element of a scatter's first operand whose index is in range.
  template <class Visit>
  void for_each_destination(const Node& node, Visit visit) const {
    const int dim = node.dims[0];
    const Shape shape = graph_[node.operands[0]].shape.values();
    const Shape index_shape = graph_[node.operands.back()].shape.values();
    Shape index_strides = contiguous_strides(index_shape).values();
    for (int other = 0; other < length(shape); ++other) index_strides[other] *= index_shape[other] == 1 ? 0 : 1;
    const Tensor indices = restride(values_[node.operands.back()], shape, index_strides);
    Shape strides = contiguous_strides(node.shape).values();
    const int64_t stride = std::exchange(strides[dim], 0);
    int64_t position = 0;
    for_each_offset(shape, strides, 0, [&](int64_t at) {
      const int64_t index = indices[position].integer();
      if (index >= 0 && index < node.shape[dim].value()) visit(position, at + index * stride);
      ++position;
    });
  }

  Tensor scatter(const Node& node) const {
    Tensor result(element_count(node.shape).value(), scalar_of(0, node.dtype));
    for_each_destination(node, [&](int64_t position, int64_t at) {
      result[at] = evaluate(Op::Add, node.dtype, std::array{result[at], values_[node.operands[0]][position]});
    });
    return result;
  }

  Tensor last_writers(const Node& node) const {
    const Sizes& shape = graph_[node.operands[0]].shape;
    const int64_t stride = contiguous_strides(shape)[node.dims[0]].value();
    Tensor result(element_count(node.shape).value(), Scalar::of_integer(-1));
    for_each_destination(node, [&](int64_t position, int64_t at) {
      result[at] = Scalar::of_integer(position / stride % shape[node.dims[0]].value());
    });
    return result;
  }

  Tensor check(const Node& node) const {
    const Tensor& conditions = values_[node.operands[1]];
    const auto failed = std::ranges::find(conditions, Scalar{});
    if (failed == conditions.end()) return conditions;
    throw_fault(node.fault, values_[node.operands[0]][failed - conditions.begin()].integer());
  }

  Tensor compute(const Node& node) const {
    switch (node.kind) {
      case NodeKind::MatMul:
      case NodeKind::KGroupedMatMul:
      case NodeKind::GroupedMatMul: return multiply(node);
      case NodeKind::Argument: return load(node.index, node.dtype);
      case NodeKind::Bitcast: return reinterpret(node);
      case NodeKind::Constant: return Tensor(element_count(node.shape).value(), node.value);
      case NodeKind::Size: return {Scalar::of_integer(node.size.value())};
      case NodeKind::Iota: {
        Tensor result;
        for (int64_t i = 0; i < node.shape[0].value(); ++i) result.push_back(Scalar::of_integer(i));
        return result;
      }
      case NodeKind::RowGroup: {
        Tensor result;
        const int64_t last = graph_[node.operands[0]].shape[0].value() - 1;
        for (const int64_t group : row_groups(node.operands[0], node.shape[0].value()))
          result.push_back(Scalar::of_integer(std::min(group, last)));
        return result;
      }
      case NodeKind::Pointwise: return apply(node);
      case NodeKind::Cast:
      case NodeKind::Relabel: return cast(node);
      case NodeKind::Check: return check(node);
      case NodeKind::Composite:
      case NodeKind::Reshape: return values_[node.operands[0]];
      case NodeKind::Permute:
      case NodeKind::Slice:
      case NodeKind::Broadcast: return move(node);
      case NodeKind::Concatenate: return concatenate(node);
      case NodeKind::Reduce: return reduce(node);
      case NodeKind::Gather: return gather(node);
      case NodeKind::TopK: return top_k(node);
      case NodeKind::Scatter: return scatter(node);
      case NodeKind::LastWriter: return last_writers(node);
    }
    return {};
  }

  const Graph& graph_;
  const Signature& signature_;
  std::span<const KernelArgument> arguments_;
  std::vector<Tensor> values_;
};

}  // namespace

void interpret(const Graph& graph, const Signature& signature, std::span<const KernelArgument> arguments) {
  Interpreter(graph, signature, arguments).run();
}

}  // namespace postlude::reference
