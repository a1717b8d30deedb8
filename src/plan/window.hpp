#pragma once

#include "lowering/stage.hpp"

namespace postlude::plan {

/// Stands for K among a product stage's axes.
constexpr ir::Axis kDepth = -1;

/// A box that moves between a buffer and a kernel's own dense copy of it, wherever in the buffer the box may be.
struct Movement {
  struct Side {
    ir::Axis axis;
    int64_t size;
  };

  ir::BufferId buffer;
  ir::Affine address;
  std::vector<Side> box;  // outermost first; the box has size 1 along the address's other axes
  DType local_dtype;
  bool stores;
};

Movement operand_movement(const lowering::Operand& operand, std::vector<Movement::Side> box, DType local_dtype);

/// What the copy pass's descriptor says of a movement, in numbers. It is all that a back end knows of a copy.
struct Window {
  struct Dimension {
    ir::Axis axis;
    int64_t extent;  // of the whole buffer; a load past it gives zero, and a store past it is dropped
    int64_t stride;
    int64_t box;
  };

  ir::BufferId buffer;
  DType dtype;
  int64_t offset;
  int alignment;  // of the element at `offset`, in bytes
  bool converts;
  bool stores;
  std::vector<Dimension> dimensions;  // in the order of the local copy, innermost first

  int64_t element_bytes() const { return ir::bytes_of(dtype); }
  /// Whether neighbours along a dimension are neighbours in memory.
  bool is_dense(int dimension) const { return dimensions[dimension].stride == 1 || dimensions[dimension].extent == 1; }
  /// Whether every run along the innermost dimension is dense and starts on a multiple of `bytes`.
  bool rows_start_on(int64_t bytes) const;
};

/// Writes a movement as a padded loop nest, and reads back what the copy pass makes of it.
Window match_window(const Movement& movement, const lowering::ProductStage& stage,
                    const std::vector<ir::Buffer>& buffers);

}  // namespace postlude::plan
