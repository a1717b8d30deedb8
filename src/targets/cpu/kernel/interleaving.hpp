#pragma once

#include "targets/cpu/kernel/vector.hpp"

/// Every kPeriod-th of the kPeriod * kLanes sums at `sums`, from the one at kTurn.
template <int kPeriod, int kTurn>
FN V<Sum> load_turn(const Sum* sums) {
  if constexpr (kPeriod == 1) {
    return load_whole<Sum>(sums);
  } else if constexpr (kPeriod % 2 == 0) {
    constexpr int kHalf = kPeriod / 2;
    return shuffle<kTurn / kHalf, 2>(load_turn<kHalf, kTurn % kHalf>(sums).lanes,
                                     load_turn<kHalf, kTurn % kHalf>(sums + kHalf * kLanes).lanes, AllLanes<kLanes>{});
  } else {
    return each_lane<Sum>([&](int lane) { return sums[lane * kPeriod + kTurn]; });
  }
}
