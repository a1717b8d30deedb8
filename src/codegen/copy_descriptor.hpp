#pragma once

#include "lowering/stage.hpp"

namespace postlude::codegen {

using lowering::kAxisK;

/// A box that moves between a buffer and a kernel's own dense copy of it, wherever in the buffer the box may be.
struct BoxCopy {
  struct Side {
    ir::Axis axis;
    Size size;
  };

  ir::BufferId buffer;
  ir::Affine address;
  std::vector<Side> box;  // outermost first; the box has size 1 along the address's other axes
  DType local_dtype;
  bool stores;
  std::map<ir::Axis, Size> stored_extents{};  // along the axes where the buffer is shorter than the stage
};

BoxCopy operand_copy(const lowering::Operand& operand, std::vector<BoxCopy::Side> box, DType local_dtype);

/// A copy as the copy pass describes it, with every extent and stride a size. Targets choose their copy instructions
/// from this alone.
struct CopyDescriptor {
  struct Dimension {
    ir::Axis axis;
    Size extent;  // as stored, without padding; a load past it gives zero, and a store past it is dropped
    Size stride;
    Size box;
  };

  ir::BufferId buffer;
  DType dtype;
  Size offset;
  int alignment;  // of the element at `offset`, in bytes
  bool converts;
  bool stores;
  std::vector<Dimension> dimensions;  // in the order of the local copy, innermost first
  bool is_packed = false;             // it moves the bytes of a decoded operand

  int64_t element_bytes() const { return ir::bytes_of(dtype); }
  /// Whether neighbours along a dimension are neighbours in memory.
  bool is_dense(int dimension) const { return dimensions[dimension].stride == 1 || dimensions[dimension].extent == 1; }
  /// Whether every run along the innermost dimension is dense and starts on a multiple of `bytes`.
  bool rows_start_on(int64_t bytes) const;
};

/// Writes a copy as a padded loop nest, and reads back what the copy pass makes of it.
CopyDescriptor describe_copy(const BoxCopy& copy, const lowering::ProductStage& stage,
                             const std::vector<ir::Buffer>& buffers);

}  // namespace postlude::codegen
