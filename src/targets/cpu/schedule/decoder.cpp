#include "targets/cpu/schedule/decoder.hpp"

#include <numeric>

#include "support/text.hpp"
#include "targets/cpu/kernel/decoding/limits.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;

constexpr int64_t kLargestWholeOffset = 1 << 22;
constexpr int64_t kMostBitsPerPosition = 64;  // fields that are further apart than this share no window

Shape in_order(int count) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Finds the windows from which the fields of a unit can be loaded.
class UnitPlanner {
 public:
  UnitPlanner(const Decoder& decoder, int64_t period_bits, int lanes)
      : decoder_(decoder), packing_{decoder.offsets, period_bits}, lanes_(lanes) {}

  /// The shortest unit whose vectors hold consecutive positions, from the cheapest kind of window.
  std::optional<UnitLayout> consecutive() const {
    for (int size = std::lcm(packing_.period(), lanes_); size <= kLongestUnit; size *= 2) {
      for (const int word_bytes : {1, 2}) {
        if (auto unit = with_windows(in_order(size), word_bytes, lanes_)) return unit;
      }
      for (int words = 1; words <= lanes_; words *= 2) {
        if (auto unit = with_windows(in_order(size), 4, words)) return unit;
      }
    }
    return std::nullopt;
  }

  /// The unit in which each lane takes all of the fields of one word in turn.
  std::optional<UnitLayout> by_words(int word_bytes) const {
    const int fields = 8 * word_bytes / decoder_.bits;
    const int window = fields * lanes_;
    const int size = std::lcm(packing_.period(), window);
    if (size > kLongestUnit) return std::nullopt;
    Shape by_address = in_order(size);
    std::ranges::stable_sort(by_address, {}, [&](int64_t position) { return packing_.offset_of(position); });
    Shape order;
    for (int i = 0; i < size; ++i)
      order.push_back(by_address[i - i % window + i % lanes_ * fields + i % window / lanes_]);
    return with_windows(std::move(order), word_bytes, lanes_);
  }

 private:
  // No window may reach past the unit's last field, which could be the end of the tensor.
  std::optional<UnitLayout> with_windows(Shape order, int word_bytes, int words) const {
    const int word_bits = 8 * word_bytes;
    const int window_bytes = word_bytes * words;
    const int64_t last_row = std::ranges::max(decoder_.row_offsets);
    int64_t last_field = 0;
    for (const int64_t position : order) last_field = std::max(last_field, packing_.offset_of(position));
    const int64_t last_start = (last_field + last_row) / 8 + 1 - last_row / word_bits * word_bytes - window_bytes;
    int64_t most_shift = 0;
    for (const int64_t offset : decoder_.row_offsets) most_shift = std::max(most_shift, offset % word_bits);

    UnitLayout unit{std::move(order), word_bytes, words, {}, {}, 0};
    unit.bytes = unit.size() / packing_.period() * packing_.stride.value() / 8;
    for (int first = 0; first < unit.size(); first += lanes_) {
      Shape bits;
      for (int lane = 0; lane < lanes_; ++lane) bits.push_back(packing_.offset_of(unit.order[first + lane]));
      const int64_t start = std::min(std::ranges::min(bits) / word_bits * word_bytes, last_start);
      if (start < 0) return std::nullopt;
      unit.window_starts.push_back(start);
      for (int lane = 0; lane < lanes_; ++lane) {
        const int64_t bit = bits[lane] - 8 * start;
        const bool is_in_reach = word_bytes == 4 ? bit / word_bits < words : bit / word_bits == lane;
        if (!is_in_reach || bit % word_bits + most_shift + decoder_.bits > word_bits) return std::nullopt;
        unit.field_starts.push_back(bit);
      }
    }
    return unit;
  }

  const Decoder& decoder_;
  Packing packing_;
  int lanes_;
};

UnitLayout doubled(UnitLayout unit) {
  const UnitLayout half = unit;
  for (const int64_t position : half.order) unit.order.push_back(half.size() + position);
  for (const int64_t start : half.window_starts) unit.window_starts.push_back(half.bytes + start);
  unit.field_starts.insert(unit.field_starts.end(), half.field_starts.begin(), half.field_starts.end());
  unit.bytes *= 2;
  return unit;
}

int64_t common_run(int64_t x, int64_t y) {
  return x == Factor::kEndless || y == Factor::kEndless ? std::min(x, y) : std::gcd(x, y);
}

void describe_factors(Decoder& decoder, const Decoding& decoding, int lanes) {
  const std::optional<Factor>& offset = decoding.offset;
  decoder.has_whole_offset = !offset || (offset->range && offset->range->low >= -kLargestWholeOffset &&
                                         offset->range->high <= kLargestWholeOffset);
  if (offset && decoder.has_whole_offset && offset->range->low == offset->range->high)
    decoder.constant_offset = static_cast<int64_t>(offset->range->low);
  decoder.has_offset = offset && !decoder.constant_offset;
  decoder.has_scale = decoding.scale.has_value();
  decoder.has_bias = decoding.bias.has_value();
  for (const std::optional<Factor>& factor : {offset, decoding.scale, decoding.bias}) {
    if (!factor) continue;
    decoder.run = common_run(decoder.run, decoder.is_along_k() ? factor->k_run : factor->line_run);
    decoder.row_run = common_run(decoder.row_run, decoder.is_along_k() ? factor->line_run : factor->k_run);
  }
  if (decoder.run % lanes != 0) decoder.run = 1;
}

bool has_sign_bit(const ir::Program& table) {
  const int half = length(table.stores) / 2;
  for (int code = 0; code < half; ++code) {
    const ir::Instruction& x = table[table.stores[code].value];
    const ir::Instruction& y = table[table.stores[half + code].value];
    if (x.opcode != ir::Opcode::Constant || y.opcode != ir::Opcode::Constant || x.value.real() != -y.value.real())
      return false;
  }
  return half > 0;
}

// All but the unit.
Decoder decoder_along(Coordinate coordinate, const Decoding& decoding, int lanes) {
  Decoder decoder;
  decoder.lane_coordinate = coordinate;
  decoder.bits = decoding.bits;
  decoder.encoding = decoding.encoding;
  decoder.table_has_sign_bit = has_sign_bit(decoding.table);
  decoder.offsets = decoding.along(coordinate).offsets;
  for (int64_t& offset : decoder.offsets) offset += (decoding.origin % 8).value();
  decoder.row_offsets = decoding.along(decoder.row_coordinate()).offsets;
  describe_factors(decoder, decoding, lanes);
  return decoder;
}

// There is none unless the fields are close together along the lanes.
std::optional<UnitPlanner> planner_for(const Decoder& decoder, const Decoding& decoding, int lanes) {
  const Size& stride = decoding.along(decoder.lane_coordinate).stride;
  if (stride == 0 || stride > kMostBitsPerPosition * length(decoder.offsets)) return std::nullopt;
  // A window may hold the fields of a whole period of rows, so all of those must exist.
  if (decoding.extent(decoder.row_coordinate()) % length(decoder.row_offsets) != 0) return std::nullopt;
  return UnitPlanner(decoder, stride.value(), lanes);
}

bool is_one_cell(const Decoder& decoder, int size) {
  return decoder.run == Factor::kEndless || decoder.run % size == 0;
}

// A unit that a row's end cuts short is decoded slowly.
bool divides_rows(const Decoder& decoder, const Decoding& decoding, int size) {
  return decoding.extent(decoder.lane_coordinate) % size == 0;
}

}  // namespace

std::optional<std::string> objection_to_decoding(const Product& product) {
  const DType dtype = product.operand_dtype;
  if (dtype != DType::Float32 && dtype != DType::BFloat16 && dtype != DType::Float16)
    return text_of("the CPU decodes no operand of a ", ir::name_of(dtype), " product");
  if (product.a.decoding) return "the CPU decodes only the second operand";
  return std::nullopt;
}

Decoder choose_decoder(const Decoding& decoding, const Size& column_stride, int lanes) {
  for (const Coordinate coordinate : {Coordinate::K, Coordinate::Line}) {
    if (coordinate == Coordinate::Line && (column_stride < 0 || column_stride > kMostColumnStride)) break;
    Decoder decoder = decoder_along(coordinate, decoding, lanes);
    const std::optional<UnitPlanner> planner = planner_for(decoder, decoding, lanes);
    if (std::optional<UnitLayout> unit = planner ? planner->consecutive() : std::nullopt) {
      decoder.unit = std::move(*unit);
      return decoder;
    }
  }
  Decoder scattered = decoder_along(Coordinate::K, decoding, lanes);
  scattered.unit = {in_order(lanes), 1, 0, {0}, Shape(lanes), 0};
  return scattered;
}

void lengthen_unit(Decoder& decoder, const Decoding& decoding, int most_fields) {
  for (int size = 2 * decoder.unit.size(); !decoder.is_scattered() && size <= most_fields; size *= 2) {
    if (!divides_rows(decoder, decoding, size) || (is_one_cell(decoder, size / 2) && !is_one_cell(decoder, size)))
      break;
    decoder.unit = doubled(std::move(decoder.unit));
  }
}

void order_by_words(Decoder& decoder, const Decoding& decoding, int lanes) {
  const std::optional<UnitPlanner> planner = planner_for(decoder, decoding, lanes);
  // Whole bytes are converted as they are loaded, which is cheaper than cutting them from words.
  for (int word_bytes = decoder.bits == 8 ? 1 : 4; planner && word_bytes >= 1; word_bytes /= 2) {
    std::optional<UnitLayout> unit = planner->by_words(word_bytes);
    // Lanes that are out of order must share their factors.
    if (!unit || !is_one_cell(decoder, unit->size())) continue;
    if (word_bytes > 1 && !divides_rows(decoder, decoding, unit->size())) continue;
    decoder.unit = std::move(*unit);
    return;
  }
}

void inline_scale(Decoder& decoder, const Decoding& decoding) {
  const int size = decoder.unit.size();
  if (decoder.is_scattered() || decoder.has_offset || decoder.has_bias || decoder.run != size) return;
  // Only whole units are read with their scales.
  if (!divides_rows(decoder, decoding, size)) return;
  decoder.inline_scale = find_inline_scale(decoding);
  if (decoder.inline_scale) decoder.has_scale = false;
}

}  // namespace postlude::codegen::cpu
