#pragma once

#include "ir/program.hpp"

namespace postlude::lowering {

/// A position along one dimension: affine in the axes, plus a value of the program where nothing affine will do.
struct Index {
  ir::Affine affine{};
  std::optional<ir::ValueId> computed{};

  auto operator<=>(const Index&) const = default;
};

using Point = std::vector<Index>;

/// Index arithmetic over the axes of a growing program. It keeps indices affine wherever splitting an axis into an
/// outer and an inner one can, which is how a reshape becomes nothing but strides.
class Indexer {
 public:
  /// A ragged split's outer axis may run past the end of the axis that was split. That suits a program whose axes are
  /// only ever set from coordinates, and never looped over.
  enum class Splits : std::uint8_t { Even, Ragged };

  /// With `multiplies`, it divides by a constant by multiplying, which is faster and is harder to recognise.
  explicit Indexer(ir::Program& program, Splits splits = Splits::Even, bool multiplies = false)
      : program_(program), kind_(splits), multiplies_(multiplies) {}

  /// An index that runs over a new axis. Extent 1 needs none.
  Index sweep(const Size& extent);

  /// Rewrites an expression in terms of the axes that its own have since been split into.
  ir::Affine resolve(const ir::Affine& affine) const;
  Point resolve(Point point) const;
  ir::Axes axes_of(const Point& point) const;

  /// The least and the greatest value.
  std::pair<Size, Size> range(const ir::Affine& affine) const;

  ir::ValueId value_of(const Index& index);
  Index scaled(const Index& index, const Size& factor, const Size& offset = 0);
  Index dot(const Point& point, const Sizes& strides);
  /// Quotient and remainder of an index that is never negative, and is below `bound` if that is known.
  std::pair<Index, Index> divide(const Index& index, const Size& divisor,
                                 const std::optional<Size>& bound = std::nullopt);
  Index clamped(const Index& index, const Size& extent);

  /// Where `point` of a tensor of `shape` lies in the tensor of `source` shape that it was reshaped from.
  Point before_reshape(const Point& point, const Sizes& shape, const Sizes& source);

 private:
  std::optional<std::pair<Index, Index>> divide_affine(const ir::Affine& affine, const Size& divisor) const;
  void split_axes(const ir::Affine& affine, const Size& divisor);

  ir::Program& program_;
  Splits kind_;
  bool multiplies_;
  std::map<ir::Axis, ir::Affine> splits_;
};

/// An indexer writes a computed offset as a sum of indices times strides. This gives a number for each term that the
/// term is a multiple of, so whatever divides them all divides the offset.
Sizes steps_of(const ir::Program& program, ir::ValueId offset);

}  // namespace postlude::lowering
