#include "targets/cuda/schedule/intrinsics.hpp"

#include <array>

namespace postlude::codegen::cuda {
namespace {

constexpr int kTensorMapRank = 5;
constexpr int64_t kTensorMapStrideBytes = int64_t{1} << 40;

bool has_whole_units(const CopyDescriptor& descriptor, int64_t bytes) {
  return descriptor.rows_start_on(bytes) && descriptor.dimensions[0].extent * descriptor.element_bytes() % bytes == 0;
}

bool fits_tensor_map(const CopyDescriptor& descriptor) {
  const auto fits = [&](const CopyDescriptor::Dimension& dimension) {
    return dimension.extent == 1 ||
           (dimension.stride > 0 && dimension.stride * descriptor.element_bytes() < kTensorMapStrideBytes);
  };
  return length(descriptor.dimensions) <= kTensorMapRank && descriptor.rows_start_on(16) &&
         std::ranges::all_of(descriptor.dimensions, fits);
}

bool accepts(Intrinsic intrinsic, const CopyDescriptor& descriptor) {
  if (descriptor.converts) return false;
  switch (intrinsic) {
    case Intrinsic::TmaLoad: return fits_tensor_map(descriptor);
    case Intrinsic::TmaStore: return fits_tensor_map(descriptor) && has_whole_units(descriptor, 16);
    case Intrinsic::AsyncCopy: return descriptor.rows_start_on(16);
    case Intrinsic::Gather:
    case Intrinsic::StagedVectors: return has_whole_units(descriptor, 16);
    case Intrinsic::Pairs: return has_whole_units(descriptor, 2 * descriptor.element_bytes());
    case Intrinsic::StagedElements:
    case Intrinsic::Elements: return true;
  }
  return false;
}

}  // namespace

std::string name_of(Intrinsic intrinsic) {
  constexpr std::array kNames = {"tma.load",       "tma.store",       "cp.async", "cp.async.gather",
                                 "staged.vectors", "staged.elements", "pairs",    "elements"};
  return kNames.at(static_cast<std::size_t>(intrinsic));
}

Intrinsic choose_intrinsic(const CopyDescriptor& descriptor, const std::vector<Intrinsic>& wanted,
                           const Switches& switches) {
  for (const Intrinsic intrinsic : wanted) {
    if (switches.offers(name_of(intrinsic)) && accepts(intrinsic, descriptor)) return intrinsic;
  }
  return Intrinsic::Elements;
}

}  // namespace postlude::codegen::cuda
