#pragma once

#include "lowering/product.hpp"
#include "targets/cpu/schedule/inline_scale.hpp"

namespace postlude::codegen::cpu {

/// How vectors of a weight's fields are loaded. A *unit* is a whole number of vectors, and of the packing's periods.
/// Each vector is cut from a *window* of consecutive words.
struct UnitLayout {
  Shape order;           // the position within the unit that each lane of each vector gets
  int word_bytes = 1;    // 1, 2 or 4; a window of the narrower words has one for each lane
  int window_words = 0;  // or zero if the fields are too scattered, and are read one at a time
  Shape window_starts;   // for each vector, in bytes from the unit's start
  Shape field_starts;    // for each lane of each vector, in bits from its window's start
  int64_t bytes = 0;     // from one unit to the next

  int size() const { return length(order); }
  bool operator==(const UnitLayout&) const = default;
};

/// How a mainloop reads a decoded weight. The lanes of a vector run along one coordinate, which *positions*
/// count, and *rows* count the other. This is part of the mainloop's source.
struct Decoder {
  lowering::Coordinate lane_coordinate{};
  int bits = 0;
  lowering::Encoding encoding{};
  bool table_has_sign_bit = false;  // a table's second half is its first half negated
  Shape offsets;      // in bits, of the positions of one period; they include the first field's place in its byte
  Shape row_offsets;  // the same for rows
  UnitLayout unit;

  /// Factors are computed once for each *cell* of `run` positions and `row_run` rows. `run` is 1 or whole vectors.
  int64_t run = lowering::Factor::kEndless;
  int64_t row_run = lowering::Factor::kEndless;
  bool has_offset = false;  // other than `constant_offset`
  bool has_scale = false;   // other than `inline_scale`
  bool has_bias = false;
  std::optional<int64_t> constant_offset;
  std::optional<InlineScale> inline_scale;  // of each unit
  bool has_whole_offset = true;             // it is an integer that stays exact when 2^23 is added to it

  bool is_along_k() const { return lane_coordinate == lowering::Coordinate::K; }
  lowering::Coordinate row_coordinate() const {
    return is_along_k() ? lowering::Coordinate::Line : lowering::Coordinate::K;
  }
  bool has_factors() const { return has_offset || has_scale || has_bias; }
  bool is_scattered() const { return unit.window_words == 0; }
  bool operator==(const Decoder&) const = default;
};

/// Why the mainloops do not decode this product's operands, if they do not.
std::optional<std::string> objection_to_decoding(const lowering::Product& product);

/// A decoder whose vectors hold consecutive positions. A tile reads every `column_stride`th of the weight's columns.
Decoder choose_decoder(const lowering::Decoding& decoding, const Size& column_stride, int lanes);

/// Lets each lane take all the fields of one word in turn, where that is possible, so that they need no shuffle. This
/// suits dot products along K, whose order is free.
void order_by_words(Decoder& decoder, const lowering::Decoding& decoding, int lanes);

/// Joins units, so that more vectors share a loop's overhead, a prefetch and a scale.
void lengthen_unit(Decoder& decoder, const lowering::Decoding& decoding, int most_fields);

/// Leaves the scale to the mainloop of dot products, if each unit has its own beside it and needs no other factor.
void inline_scale(Decoder& decoder, const lowering::Decoding& decoding);

}  // namespace postlude::codegen::cpu
