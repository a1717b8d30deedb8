#include "frontend/trace.hpp"

#include <atomic>
#include <utility>

#include "frontend/dimensions.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude {
namespace frontend {
namespace {

thread_local Trace* innermost = nullptr;
std::atomic<std::uint64_t> traces_started = 0;

void require_at_most(int count, int limit, std::string_view things) {
  if (count > limit) throw UnsupportedError(text_of("the function is past the limit of ", limit, " ", things));
}

}  // namespace

void require_within_limits(int arguments, int results) {
  require_at_most(arguments, ir::kMaxArguments, "arguments");
  if (results > ir::kMaxResults)
    throw UnsupportedError(text_of("the function returns ", results, " results, past the limit of ", ir::kMaxResults));
}

Trace::Trace(DType default_float)
    : id_(++traces_started), outer_(std::exchange(innermost, this)), default_float_(default_float) {}

Trace::~Trace() { innermost = outer_; }

Trace& Trace::current() {
  if (innermost == nullptr)
    throw UnsupportedError("a traced value can be used only while its function is being traced");
  return *innermost;
}

Value Trace::argument(int index, const ir::Buffer& buffer) {
  return wrap(graph_.argument(index, buffer.dtype, buffer.shape), buffer.by_value);
}

Value Trace::missing(DType dtype, double fill, bool is_scalar) {
  return wrap(graph_.constant(ir::scalar_of(fill, dtype), dtype, is_scalar ? Sizes{} : Sizes{1}));
}

ir::Graph Trace::finish(const std::vector<Value>& results) {
  if (results.empty()) throw UnsupportedError("the function returns nothing");
  std::vector<ir::NodeId> nodes;
  nodes.reserve(results.size());
  for (const Value& result : results) nodes.push_back(node_of(result));
  graph_.set_results(nodes);
  return graph_;
}

ir::NodeId Trace::node_of(const Value& value) {
  if (is_literal(value)) return graph_.constant({value.literal_}, value.dtype_);
  if (value.trace_ != id_) throw UnsupportedError("a value kept from an earlier call was used; pass it as an argument");
  return value.node_;
}

Value Trace::record(ir::NodeId node, bool weak) {
  for (ir::NodeId id = length(chains_); id < graph_.node_count(); ++id) {
    int longest = 0;
    for (const ir::NodeId operand : graph_[id].operands) longest = std::max(longest, chains_[operand]);
    chains_.push_back(graph_[id].is_product() ? 0 : longest + (id == node ? 1 : 0));
    product_count_ += graph_[id].is_product() ? 1 : 0;
  }
  require_at_most(++operation_count_, ir::kMaxOperations, "nodes");
  require_at_most(product_count_, ir::kMaxProducts, "products");
  require_at_most(chains_[node], ir::kMaxChain, "nodes in a chain with no product");
  return wrap(node, weak);
}

Value Trace::wrap(ir::NodeId node, bool weak) const {
  Value value;
  value.trace_ = id_;
  value.node_ = node;
  value.dtype_ = graph_[node].dtype;
  value.weak_ = weak;
  return value;
}

Value Trace::call_seed() {
  if (!draws_.call_seed)
    throw UnsupportedError("this call has no generator to draw from; give seed=, with an integer argument");
  draws_.uses_call_seed = true;
  return *draws_.call_seed;
}

}  // namespace frontend

Value::Value(double number) : literal_(ir::Scalar::of_real(number).bits) {}

Value::Value(const Size& size) : Value(size.example()) {
  if (size.is_constant()) return;
  frontend::Trace& trace = frontend::Trace::current();
  *this = trace.wrap(trace.graph().size(size), true);
}

Sizes shape_of(const Value& value) {
  if (frontend::Trace::is_literal(value)) return {};
  frontend::Trace& trace = frontend::Trace::current();
  return trace.graph()[trace.node_of(value)].shape;
}

Size Value::extent(int dim) const {
  const Sizes shape = shape_of(*this);
  return shape[frontend::resolve_dim(dim, length(shape))];
}

Shape Value::shape() const {
  const Sizes shape = shape_of(*this);
  if (std::ranges::all_of(shape, &Size::is_constant)) return shape.values();
  const sizes::Branch branch("a call of Value::shape, where Value::extent would do");
  return shape.values();
}

}  // namespace postlude
