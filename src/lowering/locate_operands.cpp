#include "lowering/decoding/recognise.hpp"
#include "lowering/joint_products.hpp"
#include "lowering/operand_copy.hpp"
#include "lowering/operand_gather.hpp"
#include "support/invariant.hpp"
#include "transforms/addends.hpp"
#include "transforms/dequantisation.hpp"
#include "transforms/gathered_rows.hpp"
#include "transforms/joint_products.hpp"
#include "transforms/panels.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Whether the input that `id` is computed from runs down the columns, so that a copy in that order transposes nothing.
bool follows_columns(const Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph;
  const auto is_full = [&](NodeId operand) {
    return graph[operand].kind != NodeKind::Broadcast && graph[operand].kind != NodeKind::Constant;
  };
  for (bool transposed = false; length(graph[id].shape) >= 2;) {
    const Node& node = graph[id];
    const int last = length(node.shape) - 1;
    if (node.kind == NodeKind::Argument) {
      const Buffer& buffer = lowering.buffers[lowering.inputs[node.index]];
      return buffer.shape[last] > 1 && buffer.shape[last - 1] > 1 &&
             transposed != (abs(buffer.strides[last - 1]) < abs(buffer.strides[last]));
    }
    if (node.kind == NodeKind::Permute) transposed = transposed != (node.dims[last - 1] > node.dims[last]);
    const auto source = std::ranges::find_if(node.operands, is_full);
    if (source == node.operands.end() || node.is_product() || node.kind == NodeKind::Reshape) return transposed;
    id = *source;
  }
  return false;
}

class Locator {
 public:
  Locator(Lowering& lowering, const OperandSupport& support)
      : lowering_(lowering), graph_(lowering.graph), support_(support) {}

  bool is_loadable(NodeId operand) const { return std::holds_alternative<OperandCopy>(loadable(operand)); }

  /// Stores the operand first, unless the mainloop can read it where it lies. The report gives `reason`, if there is
  /// one.
  OperandCopy locate(NodeId operand, const std::string& reason = "") {
    auto found = loadable(operand);
    // If the operand is a view, store what it views first, since other products may read other views of the same value.
    for (const NodeId stored : {transforms::behind_views(graph_, operand), operand}) {
      if (std::holds_alternative<OperandCopy>(found)) break;
      // An input is in memory already, and so is the source of what an earlier segment computes.
      if (stored != operand && (graph_[stored].kind == NodeKind::Argument || graph_.is_from_product(stored))) continue;
      store_rounded(lowering_, stored, follows_columns(lowering_, stored),
                    "a product reads it, and " + (reason.empty() ? std::get<std::string>(found) : reason));
      found = loadable(operand);
    }
    expect(std::holds_alternative<OperandCopy>(found), "a stored operand is a copy");
    return std::get<OperandCopy>(found);
  }

 private:
  std::variant<OperandCopy, std::string> loadable(NodeId operand) const {
    auto found = as_copy(lowering_, operand);
    const auto* copy = std::get_if<OperandCopy>(&found);
    if (copy == nullptr) return found;
    const Node& node = graph_[operand];
    const DType dtype = lowering_.buffers[copy->buffer].dtype;
    if (dtype != node.dtype && (!support_.converts || dtype == DType::Bool)) return "it is cast";
    const bool pads_batch = !std::equal(node.shape.begin(), node.shape.end() - 2, copy->stored.begin());
    if (copy->stored != node.shape && (!support_.pads || pads_batch)) return "it is padded";
    return found;
  }

  Lowering& lowering_;
  const Graph& graph_;
  const OperandSupport& support_;
};

// `side` is 0 for a and 1 for b.
Product::Matrix as_matrix(const OperandCopy& copy, const Sizes& shape, int side, int product_rank) {
  const int lines = length(shape) - 2 + side;
  const int k = length(shape) - 1 - side;
  Product::Matrix matrix{copy.buffer, copy.offset, Sizes(copy.strides.end() - product_rank, copy.strides.end()),
                         shape[k] == 1 ? 1 : copy.strides[k]};
  matrix.strides.end()[-1 - side] = 0;
  if (length(shape) > product_rank) matrix.group_stride = copy.strides[0];
  if (copy.stored[lines] < shape[lines]) matrix.stored_lines = copy.stored[lines];
  if (copy.stored[k] < shape[k]) matrix.stored_k = copy.stored[k];
  return matrix;
}

// The matrix is addressed by its lines, which follow each other from one batch or group to the next.
Product::Matrix as_matrix(const SharedDecoding& decoding, const Sizes& shape, int side, int product_rank) {
  Sizes lines = shape;
  lines.end()[-1 - side] = 1;
  Sizes strides = contiguous_strides(lines);
  for (int dim = 0; dim < length(shape); ++dim) {
    const bool shares_matrix = side == 1 && dim < length(shape) - 2 && decoding->extent(Coordinate::Matrix) == 1;
    if (lines[dim] == 1 || shares_matrix) strides[dim] = 0;
  }
  Product::Matrix matrix = as_matrix(OperandCopy{decoding->buffer, 0, strides, shape}, shape, side, product_rank);
  matrix.decoding = decoding;
  return matrix;
}

class ProductLocator {
 public:
  ProductLocator(Lowering& lowering, NodeId id, const transforms::Addend& operands, OperandSupport support)
      : lowering_(lowering),
        graph_(lowering.graph),
        id_(id),
        node_(graph_[id]),
        a_(operands.a),
        panels_(operands.panels),
        support_(std::move(support)),
        product_{graph_[a_].dtype, node_.shape, graph_[a_].shape.back()} {}

  Product run() {
    for (const NodeId panel : panels_) {
      const Size first = product_.panels.empty() ? 0 : product_.panels.back().end_column;
      product_.panels.push_back({{}, first, first + graph_[panel].shape.back()});
    }
    if (node_.kind == NodeKind::GroupedMatMul) product_.ends = in_memory(lowering_, node_.operands[2]);
    if (node_.kind == NodeKind::KGroupedMatMul) {
      product_.k_ends = in_memory(lowering_, node_.operands[2]);
      support_.pads = false;
      support_.objection_to_decoding = {};
    }
    const OperandSupport for_panels = support_for_panels();
    const bool decodes = try_decoding(for_panels);
    if (!product_.a.decoding) product_.a = locate(a_, 0, support_, "");
    for (int i = 0; i < length(panels_) && !decodes; ++i) {
      if (!obstacle_.empty() && !Locator(lowering_, for_panels).is_loadable(panels_[i])) {
        if (const std::optional<bool> by_columns = is_packed_along_k(lowering_, panels_[i]))
          store_rounded(lowering_, panels_[i], *by_columns, "a product reads it, and " + obstacle_);
      }
      product_.panels[i].matrix = locate(panels_[i], 1, for_panels, obstacle_);
    }
    return std::move(product_);
  }

 private:
  template <class Found>
  Product::Matrix matrix_of(const Found& found, NodeId operand, int side) const {
    return as_matrix(found, graph_[operand].shape, side, length(node_.shape));
  }

  // Gives the matrix, or else the reason why the mainloop cannot gather it. The reason is empty if it is no gather.
  std::variant<Product::Matrix, std::string> gathered(NodeId operand, int side, const OperandSupport& support) {
    const std::optional<OperandGather> found = as_gather(lowering_, operand, side);
    if (!found || (product_.k_ends && !found->rows->is_along_k)) return "";
    const Buffer& buffer = lowering_.buffers[found->copy.buffer];
    if (buffer.dtype != product_.operand_dtype && (!support.converts || buffer.dtype == DType::Bool)) return "";
    Product::Matrix matrix = matrix_of(found->copy, operand, side);
    matrix.gather = found->rows;
    if (found->rows->is_along_k) matrix.k_stride = 0;
    if (const std::optional<std::string> reason = support.objection_to_gathering(product_, matrix, buffer, side))
      return *reason;
    return matrix;
  }

  // A source that is computed is stored in place of its gathered rows, if it is the smaller of the two.
  void store_computed_source(NodeId operand) {
    const std::optional<transforms::GatheredRows> rows = transforms::as_gathered_rows(graph_, operand);
    if (!rows) return;
    const NodeId source = transforms::behind_views(graph_, rows->source);
    const bool is_computed = !graph_[source].operands.empty() && !graph_.is_from_product(source);
    if (is_computed && element_count(graph_[source].shape) < element_count(graph_[operand].shape))
      store_rounded(lowering_, source, false, "a product gathers its rows, and it is computed");
  }

  Product::Matrix locate(NodeId operand, int side, const OperandSupport& support, std::string reason) {
    Locator locator(lowering_, support);
    if (support.objection_to_gathering && !locator.is_loadable(operand)) {
      store_computed_source(operand);
      auto found = gathered(operand, side, support);
      if (auto* matrix = std::get_if<Product::Matrix>(&found)) return std::move(*matrix);
      if (!std::get<std::string>(found).empty()) reason = std::get<std::string>(found);
    }
    return matrix_of(locator.locate(operand, reason), operand, side);
  }

  // A tile may hold columns of several panels, and loads them all in one way.
  OperandSupport support_for_panels() const {
    if (panels_.size() == 1) return support_;
    std::set<DType> dtypes;
    for (const NodeId panel : panels_) {
      const auto found = as_copy(lowering_, panel);
      const auto* copy = std::get_if<OperandCopy>(&found);
      dtypes.insert(copy != nullptr && copy->stored == graph_[panel].shape ? lowering_.buffers[copy->buffer].dtype
                                                                           : product_.operand_dtype);
    }
    return {false, support_.converts && dtypes.size() == 1};
  }

  // Fills in `matrix` if the mainloop can decode the operand, and else gives the reason. The reason is empty for a
  // plain copy, which has nothing to decode.
  std::optional<std::string> decode(NodeId operand, int side, const OperandSupport& support, Product::Matrix& matrix) {
    if (Locator(lowering_, support).is_loadable(operand)) return "";
    const auto found = as_decoding(lowering_, operand, side);
    if (const auto* reason = std::get_if<std::string>(&found))
      return std::holds_alternative<OperandCopy>(as_copy(lowering_, operand)) ? "" : *reason;
    matrix = matrix_of(std::get<SharedDecoding>(found), operand, side);
    return std::nullopt;
  }

  // Whether plain code may never round the product to 16 bits, as with `out_dtype`.
  bool is_widened() const {
    for (NodeId id = id_; id < graph_.node_count(); ++id) {
      const Node& node = graph_[id];
      if (node.kind == NodeKind::Relabel && bytes_of(node.dtype) > 2 &&
          transforms::behind_views(graph_, node.operands[0]) == id_)
        return true;
    }
    return false;
  }

  // The fp8 tensor cores lose a few bits of each block's sum, which only a product that is rounded anyway can afford.
  bool try_scaling_blocks() {
    if (!support_.scales_blocks || !product_.panels[0].matrix.decoding->is_float8() || is_widened()) return false;
    const auto found = transforms::as_dequantisation(graph_, a_);
    if (found && graph_[found->codes].kind == NodeKind::Cast)
      store_rounded(lowering_, found->codes, false, "a product reads it, and it is computed");
    if (found && transforms::as_gathered_rows(graph_, found->codes) && !graph_.is_from_product(found->codes))
      store_rounded(lowering_, found->codes, false, "a product scales it by blocks, and its rows are gathered");
    return !decode(a_, 0, support_, product_.a) && !support_.objection_to_decoding(product_);
  }

  // Offers the target both operands decoded, and then b alone.
  bool try_decoding(const OperandSupport& for_panels) {
    if (!support_.objection_to_decoding || !is_floating(product_.operand_dtype)) return false;
    for (int i = 0; i < length(panels_); ++i) {
      if (const std::optional<std::string> reason = decode(panels_[i], 1, for_panels, product_.panels[i].matrix)) {
        obstacle_ = *reason;
        return false;
      }
    }
    if (try_scaling_blocks()) return true;
    product_.a = {};
    obstacle_ = support_.objection_to_decoding(product_).value_or("");
    return obstacle_.empty();
  }

  Lowering& lowering_;
  const Graph& graph_;
  NodeId id_;
  const Node& node_;
  NodeId a_;
  std::vector<NodeId> panels_;
  OperandSupport support_;
  Product product_;
  std::string obstacle_;  // to decoding b, if there is more to say than that it is no copy
};

// One mainloop reads all addends in one way. An operand of a shallow one is cheap to store in the first one's order.
Product locate_addend(Lowering& lowering, NodeId id, const transforms::Addend& addend, const Product& first,
                      const OperandSupport& support) {
  constexpr int kShallow = 8;  // times less deep than the first
  Product found = ProductLocator(lowering, id, addend, support).run();
  const auto turn = [&](NodeId operand, int side, Product::Matrix& matrix, const Product::Matrix& model) {
    const bool is_along_k = model.k_stride == 1;
    if ((matrix.k_stride == 1) == is_along_k || found.k_extent == 1) return;
    if (kShallow * found.k_extent > first.k_extent || lowering.rounded.contains(operand))
      throw Unsummable{id, "their operands lie differently in memory"};
    store_rounded(lowering, operand, is_along_k == (side == 1), "it is read in the same order as a larger addend");
    const OperandCopy copy = Locator(lowering, support).locate(operand);
    matrix = as_matrix(copy, lowering.graph[operand].shape, side, length(found.shape));
  };
  turn(addend.a, 0, found.a, first.a);
  for (int i = 0; i < length(addend.panels); ++i)
    turn(addend.panels[i], 1, found.panels[i].matrix, first.panels[std::min(i, length(first.panels) - 1)].matrix);
  return found;
}

// Adds a further member of a joint product, whose columns follow those that `joint` has so far.
void locate_member(Lowering& lowering, NodeId id, const Node& member, Product& joint, const OperandSupport& support) {
  const Product::Panel last = joint.panels.back();
  for (const transforms::Addend& addend : transforms::addends_of(lowering.graph, member)) {
    for (Product::Panel& panel :
         joint.addends.emplace_back(locate_addend(lowering, id, addend, joint, support)).panels) {
      panel.first_column += last.end_column;
      panel.end_column += last.end_column;
      panel.accumulator = last.accumulator + 1;
    }
  }
  std::ranges::copy(joint.addends.back().panels, std::back_inserter(joint.panels));
}

}  // namespace

Product locate_operands(Lowering& lowering, NodeId id, const OperandSupport& support) {
  const std::vector<Node> members = transforms::members_of(lowering.graph, lowering.graph[id]);
  const std::vector<transforms::Addend> addends = transforms::addends_of(lowering.graph, members[0]);
  if (members.size() > 1) require_unpadded(lowering, id);
  if (members.size() == 1 && addends.size() == 1) return ProductLocator(lowering, id, addends[0], support).run();
  if (!support.sums) throw Unsummable{id, "the general path was asked for"};
  const OperandSupport plain{.converts = support.converts};
  Product product = ProductLocator(lowering, id, addends[0], plain).run();
  for (int i = 1; i < length(addends); ++i)
    product.addends.push_back(locate_addend(lowering, id, addends[i], product, plain));
  for (int i = 1; i < length(members); ++i) locate_member(lowering, id, members[i], product, plain);
  return product;
}

}  // namespace postlude::lowering
