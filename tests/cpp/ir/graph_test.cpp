#include "ir/graph.hpp"

#include <gtest/gtest.h>

#include "ir/print.hpp"
#include "postlude/error.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::ir {
namespace {

struct Example {
  Graph graph;
  NodeId accum = graph.argument(0, DType::Float32, {2, 3});

  std::string canonical_text(NodeId result) {
    graph.set_results({result});
    return to_text(transforms::canonicalise(graph));
  }
};

TEST(Graph, ABadNodeFailsWhereItIsMade) {
  auto [graph, x] = Example();
  const NodeId turned = graph.permute(x, {1, 0});
  const NodeId narrow = graph.cast(x, DType::Float16);
  const NodeId cube = graph.reshape(x, {1, 2, 3});
  const int count = graph.node_count();
  EXPECT_THROW(graph.pointwise(Op::Add, {x}), std::logic_error);
  EXPECT_THROW(graph.pointwise(Op::Add, {x, turned}), std::logic_error);
  EXPECT_THROW(graph.pointwise(Op::Add, {x, narrow}), std::logic_error);
  EXPECT_THROW(graph.pointwise(Op::Xor, {x, x}), std::logic_error);
  EXPECT_THROW(graph.reshape(x, {4}), std::logic_error);
  EXPECT_THROW(graph.permute(cube, {1, 0, 0}), std::logic_error);
  EXPECT_THROW(graph.slice(x, 1, 1, 2, 2), std::logic_error);
  EXPECT_THROW(graph.broadcast(x, {4, 3}), std::logic_error);
  EXPECT_THROW(graph.reshape(x, {1, 1, 1, 1, 1, 1, 1, 2, 3}), UnsupportedError);
  EXPECT_EQ(graph.node_count(), count);
}

TEST(Graph, TheCanonicalOrderIgnoresHowTheGraphWasBuilt) {
  const auto text = [](bool exp_first, bool swapped) {
    Example example;
    const auto apply = [&](Op op) { return example.graph.pointwise(op, {example.accum}); };
    if (exp_first) apply(Op::Tanh);  // never used
    const NodeId first = apply(exp_first ? Op::Exp : Op::Sin);
    const NodeId second = apply(exp_first ? Op::Sin : Op::Exp);
    return example.canonical_text(example.graph.pointwise(
        Op::Sub, exp_first != swapped ? std::vector{first, second} : std::vector{second, first}));
  };
  EXPECT_EQ(text(true, false), text(false, false));
  EXPECT_NE(text(true, false), text(true, true));
}

TEST(Graph, TheCanonicalOrderHasEachNeededNodeOnceAfterItsOperands) {
  auto [graph, x] = Example();
  graph.pointwise(Op::Neg, {x});
  std::vector<NodeId> chain = {x};
  for (int i = 0; i < 100; ++i) chain.push_back(graph.pointwise(Op::Mul, {chain.back(), chain.back()}));
  EXPECT_EQ(graph.canonical_order({chain.back(), chain[50]}), chain);
}

TEST(Graph, KnowsWhatIsComputedFromAProduct) {
  auto [graph, x] = Example();
  const NodeId power = graph.pointwise(Op::Exp, {x});
  const NodeId product = graph.matmul(power, graph.transpose(x));
  EXPECT_FALSE(graph.is_from_product(power));
  EXPECT_TRUE(graph.is_from_product(graph.pointwise(Op::Neg, {product})));
}

TEST(Graph, PassesMergeRepeatsAndDropNoOpsButKeepACast) {
  auto [graph, x] = Example();
  const NodeId rounded = graph.cast(graph.cast(x, DType::BFloat16), DType::Float32);
  const NodeId same = graph.reshape(graph.permute(rounded, {0, 1}), {2, 3});
  graph.set_results(
      {graph.pointwise(Op::Add, {graph.pointwise(Op::Exp, {rounded}), graph.pointwise(Op::Exp, {same})})});
  const Graph optimised = transforms::optimise(graph, {});
  const Node& sum = optimised[optimised.results()[0]];
  EXPECT_EQ(sum.operands.at(0), sum.operands.at(1));
  EXPECT_EQ(optimised[1].kind, NodeKind::Cast);
  EXPECT_EQ(optimised[1].dtype, DType::BFloat16);
}

}  // namespace
}  // namespace postlude::ir
