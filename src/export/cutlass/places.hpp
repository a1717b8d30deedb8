#pragma once

#include "export/cutlass/lower.hpp"
#include "export/formulas.hpp"
#include "export/native/interface.hpp"

namespace postlude::exporting::cutlass {

using codegen::Code;
using codegen::fill_in;

/// CUTLASS's type for a dtype in memory.
std::string_view element_name(DType dtype);

/// Where the buffers of a lowering are, as expressions over the generated `call`, and whether CUTLASS can reach them.
class Places {
 public:
  Places(const lowering::Lowering& lowering, const native::Interface& interface);

  const ir::Buffer& buffer(ir::BufferId id) const { return lowering_.buffers[id]; }
  static std::string number(const Size& size) { return Formulas()(size); }

  /// A parameter's name in the generated `call`.
  std::string member(ir::BufferId id) const;
  /// A pointer to `element`, which has the size of the buffer's dtype.
  std::string pointer(ir::BufferId id, const Size& offset, std::string_view element) const;
  std::string pointer(ir::BufferId id, const Size& offset) const {
    return pointer(id, offset, element_name(buffer(id).dtype));
  }
  /// A `Matrix` whose lines are `line_stride` apart.
  std::string matrix(ir::BufferId id, const ir::Affine& address, const Size& line_stride) const;

  /// Refuses unless lines of `extent` elements, `step` apart, can be moved in whole, aligned pieces of 16 bytes.
  void require_aligned_lines(ir::BufferId id, const ir::Affine& address, const Size& step, const Size& extent,
                             const Size& line_stride, std::string_view along) const;

  const Size& workspace_bytes() const { return workspace_bytes_; }

 private:
  const lowering::Lowering& lowering_;
  const native::Interface& interface_;
  std::map<ir::BufferId, Size> totals_at_;  // in elements
  Size workspace_bytes_ = 0;
};

}  // namespace postlude::exporting::cutlass
