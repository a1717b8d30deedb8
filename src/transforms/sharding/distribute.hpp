#pragma once

#include "ir/subgraph.hpp"
#include "transforms/origins.hpp"
#include "transforms/sharding/shard.hpp"

namespace postlude::transforms {

/// A function on a mesh runs one segment at a time, since each product may be shared out in its own way.
struct Segments {
  explicit Segments(const ir::Graph& traced);

  ir::Graph graph;
  std::vector<ir::Subgraph> parts;  // each has at most one product, with its siblings
};

/// If an input is sharded along `origin`, then a segment's work can be shared out by `cut`.
struct Candidate {
  Origin origin;
  Cut cut;
};

/// The cuts are of the segment's product, or else of its first result. Those that follow a come before b's.
std::vector<Candidate> candidates_of(const ir::Graph& segment);

/// One rank's part of a segment. Its caller keeps a table of arrays by node, which starts with the pieces.
struct RankProgram {
  struct Piece {
    ir::NodeId placeholder;
    int input;
    Cuts cuts;
  };
  struct Round {
    std::vector<Exchange> exchanges;  // these come first
    ir::Subgraph kernels;             // it may have no outputs
  };

  std::vector<Piece> pieces;
  std::vector<Round> rounds;
  std::vector<ir::NodeId> results;
  std::vector<Cuts> cuts;  // of each result
};

/// `wanted` says which inputs need a gradient. Throws NotLocal.
RankProgram distribute(const ir::Graph& segment, const std::vector<Axis>& axes, const std::vector<int>& coordinates,
                       const std::vector<bool>& wanted);

}  // namespace postlude::transforms
