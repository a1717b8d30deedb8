#pragma once

// An element is `(number + offset) * scale + bias`. The generator defines kHasOffset, kHasScale and kHasBias for the
// factors that its kernel computes, and kConstantOffset for use where there is no other. A cell is kRun positions long,
// and kRowRun rows share it.

#include "targets/cpu/kernel/decoding/limits.hpp"
#include "targets/cpu/kernel/decoding/task.hpp"

constexpr int kFactors = kHasOffset + kHasScale + kHasBias;
constexpr i64 kMostPositions = kLanesAlongK ? 4096 : 2048;  // whose factors are held at once
constexpr i64 kFactorPitch = (kMostPositions + 2 * kLongestUnit) / kRun + 3 * kLanes;

/// The factors of one vector of elements.
struct Factors {
  /// `row` is what `FactorRows` gives, and the vector starts at `position`.
  FN Factors(const f32* row, u64 position) {
    const auto read = [&](int factor) ALWAYS_INLINE {
      const f32* const cell = row + factor * kFactorPitch + position / kRun;
      return kRun == 1 ? load_whole<f32>(cell) : V<f32>(*cell);
    };
    offset = kHasOffset ? read(0) : V<f32>(kConstantOffset);
    scale = kHasScale ? read(kHasOffset) : V<f32>(1);
    bias = kHasBias ? read(kHasOffset + kHasScale) : V<f32>(-0.0F);  // adding -0 changes nothing, and so folds away
  }

  /// `number` has its offset already.
  FN V<f32> apply(V<f32> number) const { return number * scale + bias; }

  V<f32> offset, scale, bias;
};

/// Holds the factors of up to kMostRows rows, and computes them again only when other cells are asked for.
template <int kMostRows>
class FactorRows {
 public:
  FN void forget() { weight_ = nullptr; }

  /// Covers the positions [first, end) of `rows` rows, `step` apart.
  FN void cover(const DecodingTask& task, const Weight& weight, u64 first_row, i64 step, i64 rows, u64 first, u64 end) {
    if constexpr (kFactors == 0) return;
    first_row_ = first_row;
    shares_rows_ = kRowRun > 1 && step == 1;
    if (shares_rows_) {
      rows = (first_row + rows - 1) / kRowRun - first_row / kRowRun + 1;
      first_row -= first_row % kRowRun;
      step = kRowRun;
    }
    const i64 first_cell = first / kRun / kLanes * kLanes;
    const i64 end_cell = least(rounded_up(pieces_in(end, kRun), kLanes), pieces_in(weight.positions, kRun));
    if (weight_ == &weight && held_.first_row == i64(first_row) && held_.rows >= rows &&
        held_.first_cell == first_cell && held_.end_cell == end_cell)
      return;
    weight_ = &weight;
    held_ = {i64(first_row), step, rows, first_cell, end_cell, factors_, kFactorPitch};
    weight.compute_factors(task, weight, held_);
  }

  /// Where the cell of position zero would be, in one of the rows that were last covered.
  FN const f32* operator[](u64 row) const {
    if constexpr (kFactors == 0) return nullptr;
    if (kRowRun > 1 && shares_rows_) row = (first_row_ % kRowRun + row) / kRowRun;
    return factors_ + row * kFactors * kFactorPitch - held_.first_cell;
  }

 private:
  alignas(64) f32 factors_[kMostRows * kFactors * kFactorPitch + 1];
  const Weight* weight_;
  FactorRequest held_;
  u64 first_row_;
  bool shares_rows_;
};

/// A mainloop's own use of the thread's scratch memory.
template <class Scratch>
FN Scratch& scratch_of(const DecodingTask& task) {
  static_assert(sizeof(Scratch) <= kDecodingScratchBytes);
  return *static_cast<Scratch*>(task.decoding_scratch);
}
