#pragma once

#include "export/cutlass/places.hpp"

namespace postlude::exporting::cutlass {

/// A visitor node. One that stores or reduces passes its input on.
struct Node {
  std::string type;
  std::string arguments = "{}";
  std::vector<int> inputs{};
  std::string comment{};
  bool free = false;  // to have again, rather than share
};

/// A tile that SM90 and SM100 move outside the tree.
struct Outside {
  DType dtype;
  std::string matrix;
};

struct Nodes {
  std::vector<Node> nodes;                        // inputs first, and the root last
  std::map<std::string, std::string> operations;  // the definitions of those that compute nodes name
  std::optional<Outside> source;
  std::optional<Outside> destination;
  std::vector<std::pair<ir::BufferId, std::string>> totals;  // with what each starts from
  int loaded_bytes = 0;                                      // for each element, over all tiles
  int stored_bytes = 0;
};

/// A node for each load, operation, store and reduction of a stage.
Nodes make_nodes(const lowering::ProductStage& stage, const Places& places, int architecture);

}  // namespace postlude::exporting::cutlass
