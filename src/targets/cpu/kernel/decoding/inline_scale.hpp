#pragma once

// Reads a scale that is stored beside its unit's fields. If there is one, the generator sets kHasInlineScale, and gives
// its dtype as InlineScale and its distance from the fields as kInlineScaleByte.

#include "targets/cpu/kernel/access.hpp"

/// Every float16 as a float32. Looking one up takes only loads, and converting it would take two instructions from the
/// vector units, which are what limits decoding.
static f32 widened_halves[kSame<InlineScale, f16> ? 1 << 16 : 1];

// The priority puts this before a program's own constructors, which may call an export.
__attribute__((constructor(101))) static void widen_halves() {
  if constexpr (kSame<InlineScale, f16>) {
    ROLLED for (u32 first = 0; first < 1 << 16; first += kLanes) {
      store_whole(widened_halves + first, widen<f16>(cast<u16>(lane_numbers<u32>() + V<u32>(first))));
    }
  }
}

template <class S = InlineScale>
FN V<f32> read_inline_scale(const u8* unit) {
  Stored<S> stored;
  __builtin_memcpy(&stored, unit + kInlineScaleByte, sizeof stored);
  if constexpr (kSame<S, f16>) {
    return V<f32>(widened_halves[stored]);
  } else if constexpr (kSame<S, bf16>) {
    return decode<bf16>(V<u32>(stored));
  } else {
    return V<f32>(stored);
  }
}
