#include "targets/cuda/schedule/decoding/packed_boxes.hpp"

#include <numeric>
#include <utility>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kLongestBoxSide = 256;  // TMA's limit, in elements
constexpr int kMostPhases = 8;
constexpr int kLongestStep = 8;
constexpr int kLargestBox = 128 << 10;

// The bytes from a line's start to the end of its last field, in the whole matrix.
Size stored_bytes(const PackedBoxes& boxes, const Size& fields) {
  const Packing& packing = boxes.along_lines();
  const int64_t last_fields = ((fields - 1) % packing.period() + 1).value();
  const int64_t last_bit = boxes.lead_bits + std::ranges::max(boxes.across_lines().offsets) +
                           *std::max_element(packing.offsets.begin(), packing.offsets.begin() + last_fields);
  return (fields - 1) / packing.period() * (packing.stride / 8) + last_bit / 8 + 1;
}

Size line_count(const PackedBoxes& boxes) {
  return ceil_div(boxes.decoding->extent(boxes.k_major ? Coordinate::Line : Coordinate::K),
                  boxes.across_lines().period());
}

// `first_line` divides the first line of every box.
void split_into_phases(PackedBoxes& boxes, int64_t first_line) {
  const Size pitch = boxes.across_lines().stride / 8;
  const int phases = kFullAlignment / alignment_of(pitch, kFullAlignment);
  if (phases == 1 || phases > kMostPhases || first_line % phases != 0 || pitch < kFullAlignment ||
      line_count(boxes) < phases)
    return;
  boxes.phases = phases;
  boxes.misalignment = static_cast<int>((pitch % kFullAlignment).value());
  boxes.lines /= phases;
  boxes.line_bytes = boxes.line_bytes * std::exchange(boxes.boxes_across, 1) + kFullAlignment;
}

// A box that is too long for TMA in bytes may not be in wider elements.
CopyDescriptor describe(const PackedBoxes& boxes, const Size& origin, int phase) {
  const Decoding& decoding = *boxes.decoding;
  const Size& k = decoding.extent(Coordinate::K);
  const Size& columns = decoding.extent(Coordinate::Line);
  const Size bytes = boxes.early_bytes(phase) + stored_bytes(boxes, boxes.k_major ? k : columns);
  const Size pitch = boxes.across_lines().stride / 8;
  const bool widens = boxes.alignment == kFullAlignment && boxes.line_bytes > kLongestBoxSide;
  const int size = widens ? alignment_of(bytes, 4) : 1;
  CopyDescriptor descriptor{decoding.buffer,
                            size == 1   ? DType::UInt8
                            : size == 2 ? DType::UInt16
                                        : DType::Int32,
                            (origin + phase * pitch - boxes.early_bytes(phase)) / size,
                            boxes.alignment,
                            false,
                            false,
                            {{boxes.k_major ? kAxisK : kColumn, bytes / size, 1, boxes.line_bytes / size},
                             {boxes.k_major ? kColumn : kAxisK, ceil_div(line_count(boxes) - phase, boxes.phases),
                              boxes.phases * pitch / size, boxes.lines}}};
  if (const Size& stride = decoding.along(Coordinate::Matrix).stride; stride != 0)
    descriptor.dimensions.push_back({kFirstBatch, decoding.extent(Coordinate::Matrix), stride / 8 / size, 1});
  descriptor.is_packed = true;
  return descriptor;
}

}  // namespace

int PackedBoxes::bit_of(int k, int group, int column) const {
  column += group * group_step;
  const int along = k_major ? k : column;
  const int across = k_major ? column : k;
  const int period = across_lines().period();
  const int line = across / period;
  const int bit = static_cast<int>(8 * early_bytes(line % phases) + lead_bits + along_lines().offset_of(along) +
                                   across_lines().offsets[across % period]);
  const int byte = line / phases * pitch() + bit / 8 % line_bytes;
  const int box = (group % groups * boxes_across + bit / 8 / line_bytes) * phases + line % phases;
  return 8 * (offset + box * box_bytes() + (is_swizzled() ? byte ^ (byte >> 3 & (pitch() - 16)) : byte)) + bit % 8;
}

int64_t column_alignment(const Decoding& decoding, const Affine& address, const Tiling& tiling) {
  const Affine column = decoding.line_in(address);
  int64_t alignment = std::gcd(column.constant.value(), tiling.width * std::max<int64_t>(column[kColumn].value(), 1));
  for (const auto& [axis, step] : column.terms)
    alignment = axis == kColumn ? alignment : std::gcd(alignment, step.value());
  return alignment;
}

std::optional<PackedBoxes> plan_packed_boxes(const Lowering& lowering, const Operand& part, const Tiling& tiling,
                                             const Switches& switches) {
  const Decoding& decoding = *part.decoding;
  const Packing& along_k = decoding.along(Coordinate::K);
  const Packing& along_columns = decoding.along(Coordinate::Line);
  const Affine column = decoding.line_in(part.address);
  const int64_t step = column[kColumn] == 0 ? 1 : column[kColumn].value();
  if (along_k.stride == 0 || along_columns.stride == 0 || step < 0 || step > kLongestStep) return std::nullopt;

  PackedBoxes boxes{part.decoding, part.address + Affine{-(column.constant % step)}, static_cast<int>(step),
                    along_k.stride < along_columns.stride};
  if (groups_interleave(part)) {
    boxes.group_step = static_cast<int>(column[kGroup].value());
    boxes.address.terms.erase(kGroup);
    if (column.constant % step + (tiling.groups - 1) * boxes.group_step >= step) return std::nullopt;
  } else {
    boxes.groups = tiling.groups;
  }
  const int64_t first_columns = column_alignment(decoding, boxes.address, tiling);
  if (tiling.depth() % along_k.period() != 0 || first_columns % along_columns.period() != 0) return std::nullopt;
  const int64_t k_units = tiling.depth() / along_k.period();
  const int64_t column_units = tiling.width * step / along_columns.period();
  const int64_t unit_bits = boxes.along_lines().stride.value();
  const int64_t bytes = (boxes.k_major ? k_units : column_units) * unit_bits / 8;
  boxes.lines = static_cast<int>(boxes.k_major ? column_units : k_units);

  // Where fields follow a header within each block, the header is loaded too, so that lines start on 16 bytes.
  const int64_t spare_bits =
      unit_bits - decoding.bits - std::ranges::max(along_k.offsets) - std::ranges::max(along_columns.offsets);
  const int64_t past_alignment = (decoding.origin % (8 * kFullAlignment)).value();
  boxes.lead_bits = static_cast<int>(past_alignment <= spare_bits ? past_alignment : past_alignment % 8);
  if (boxes.lead_bits > spare_bits || bytes * boxes.lines > kLargestBox) return std::nullopt;

  // A warp's lanes read from several lines at once, unless one line holds eight values of K for them.
  const bool needs_swizzle = boxes.k_major || along_k.period() < 8;
  boxes.line_bytes = static_cast<int>(needs_swizzle && bytes % kLineBytes == 0 ? kLineBytes : bytes);
  boxes.boxes_across = static_cast<int>(bytes / boxes.line_bytes);

  const Size origin = (decoding.origin - boxes.lead_bits) / 8;
  const int64_t between_tiles = boxes.k_major ? bytes : first_columns / along_columns.period() * unit_bits / 8;
  boxes.alignment = lowering.buffers[decoding.buffer].alignment;
  for (const Size& offset : {origin, Size(between_tiles), decoding.along(Coordinate::Matrix).stride / 8})
    boxes.alignment = alignment_of(offset, boxes.alignment);
  if (tiling.architecture->has_tma)
    split_into_phases(boxes, boxes.k_major ? first_columns / along_columns.period() : k_units);
  boxes.alignment = alignment_of(boxes.phases * (boxes.across_lines().stride / 8), boxes.alignment);

  for (int phase = 0; phase < boxes.phases; ++phase) boxes.descriptors.push_back(describe(boxes, origin, phase));
  boxes.intrinsic = choose_intrinsic(boxes.descriptors[0], {operand_intrinsic(*tiling.architecture)}, switches);
  const auto is_short = [](const CopyDescriptor& box) {
    return max(box.dimensions[0].box, box.dimensions[1].box) <= kLongestBoxSide;
  };
  const bool suits_tma = boxes.intrinsic == Intrinsic::TmaLoad && std::ranges::all_of(boxes.descriptors, is_short);
  return !tiling.architecture->has_tma || suits_tma ? std::optional(boxes) : std::nullopt;
}

}  // namespace postlude::codegen::cuda
