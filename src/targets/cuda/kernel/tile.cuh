#pragma once

// Where each accumulator of a thread lies in its tile. wgmma and mma.sync agree on this, so one epilogue serves both.
//
// A tile's columns are [kParts][kGroups][kWidth]. A warp has all of them, in kSlabs slabs of 16 rows. Of each slab a
// thread has two rows, and of every 8 columns two. So its elements are numbered by r < kRows, g and c < kColumns.

#include "targets/cuda/kernel/ptx.cuh"

constexpr int kRows = 2 * kSlabs;
constexpr int kColumns = kWidth / 4;
constexpr int kTileRows = kTileWarps * kSlabs * 16;
constexpr int kTileColumns = kParts * kGroups * kWidth;

// The epilogue goes patch by patch. A patch is kStrip columns of a slab, and a thread's share of it is a fragment.
constexpr int kFragment = kStrip / 2;
constexpr int kPatches = kGroups * kWidth / kStrip * kSlabs;

using Accumulators = Sum[kSlabs][kTileColumns / 2];

FN int first_row_of(int warp) {
  constexpr int kWarpsPerSlab = kSlabStride / 16;
  return warp / kWarpsPerSlab * kSlabs * kSlabStride + warp % kWarpsPerSlab * 16;
}

/// A warp's share of a tile.
struct Tile {
  int row, group, column;  // of its first element
  int row_slot, group_slot, column_slot;
  int batch[kBatchRank + 1];
  // Only in a grouped product:
  int end_row;  // of its group
  bool exists = true;
  bool is_zero = false;  // its rows are past the last end

  FN int row_of(int r) const { return row + r / 2 * kSlabStride + r % 2 * 8 + lane() / 4; }
  FN int column_of(int c) const { return column + c / 2 * 8 + lane() % 4 * 2 + c % 2; }
};

struct Patch {
  int slab, g, first_column;

  FN explicit Patch(int index)
      : slab(index % kSlabs), g(index / kSlabs * kStrip / kWidth), first_column(index / kSlabs * kStrip % kWidth) {}
  /// How many of its group's columns have had all their patches, once this one is done.
  FN int finished_columns() const { return first_column + (slab == kSlabs - 1 ? kStrip : 0); }
  FN int r(int element) const { return slab * 2 + element / 2 % 2; }
  FN int c(int element) const { return first_column / 4 + element / 4 * 2 + element % 2; }
};

/// Whether this thread has a patch's `column`, and which element that is of its row `r`.
FN bool holds_column(int column) { return column % 8 / 2 == lane() % 4; }
FN int element_at(int r, int column) { return column / 8 * 4 + r % 2 * 2 + column % 2; }

template <class T>
struct Fragment {
  T elements[kFragment];

  FN T& operator[](int element) { return elements[element]; }
  FN T operator[](int element) const { return elements[element]; }

  /// For an index that is known only at run time, which would otherwise move the fragment out of registers.
  FN T select(int element) const {
    T found = elements[0];
    UNROLL for (int e = 1; e < kFragment; ++e) found = e == element ? elements[e] : found;
    return found;
  }
};

FN Fragment<Sum> fragment_of(const Accumulators& sums, int part, Patch patch) {
  Fragment<Sum> fragment;
  UNROLL for (int e = 0; e < kFragment; ++e) fragment[e] =
      sums[patch.slab][((part * kGroups + patch.g) * kWidth + patch.first_column) / 2 + e];
  return fragment;
}

/// Two elements from neighbouring columns, as they lie in memory.
template <class S>
struct Pair {
  static constexpr int kBytes = sizeof(Stored<S>);
  static constexpr int kWords = kBytes > 2 ? kBytes / 2 : 1;
  struct alignas(4 * kWords) Words {
    u32 at[kWords];
  };

  Words words;

  FN static Pair of_stored(Stored<S> low, Stored<S> high) {
    if constexpr (kBytes > 2) {
      const Stored<S> both[] = {low, high};
      return reinterpret<Pair>(reinterpret_cast<const Words&>(both));
    } else {
      return {{(u32(low) & ((1U << 8 * kBytes) - 1)) | u32(high) << 8 * kBytes}};
    }
  }

  template <class T>
  FN static Pair of(T low, T high) {
    if constexpr (kIsSmallFloat<S> && kSame<T, f32>) {
      return {{encode_pair<S>(low, high)}};
    } else {
      return of_stored(narrow<S>(low), narrow<S>(high));
    }
  }

  FN static Pair at(const void* address) {
    if constexpr (kBytes == 1) return {{*static_cast<const u16*>(address)}};
    return {*static_cast<const Words*>(address)};
  }

  FN void put(void* address) const {
    if constexpr (kBytes == 1) {
      *static_cast<u16*>(address) = words.at[0];
    } else {
      *static_cast<Words*>(address) = words;
    }
  }

  FN Held<S> operator[](int second) const {
    if constexpr (kSame<S, bf16>) {
      return reinterpret<f32>(second ? words.at[0] & 0xFFFF0000 : words.at[0] << 16);
    } else if constexpr (kBytes <= 2) {
      return widen<S>(Stored<S>(words.at[0] >> 8 * kBytes * second));
    } else if constexpr (kBytes == 4) {
      return widen<S>(reinterpret<Stored<S>>(words.at[second]));
    } else {
      return widen<S>(reinterpret<Stored<S>>(u64(words.at[2 * second + 1]) << 32 | words.at[2 * second]));
    }
  }
};

/// An argument that varies along the columns only, read once a tile. Lane l keeps columns 2 l and the next of every 64.
template <class S>
struct RowVector {
  static constexpr int kHeld = (kGroups * kWidth + 63) / 64;

  Pair<S> held[kHeld];
  Pair<S> spread[kStrip / 8];

  /// `read(group, column)` gives a pair.
  template <class Read>
  FN void fetch(const Tile& tile, Read read) {
    UNROLL for (int i = 0; i < kHeld; ++i) {
      const int place = min(64 * i + 2 * lane(), kGroups * kWidth - 2);
      held[i] = read(tile.group + place / kWidth, tile.column + place % kWidth);
    }
  }

  /// Hands each thread its own columns of a patch. The compiler never merges equal shuffles, so slabs share these.
  FN void prepare(Patch patch) {
    if (patch.slab > 0) return;
    UNROLL for (int i = 0; i < kStrip / 8; ++i) {
      const int place = patch.g * kWidth + patch.first_column + 8 * i;
      UNROLL for (int w = 0; w < Pair<S>::kWords; ++w) {
        spread[i].words.at[w] = __shfl_sync(~0U, held[place / 64].words.at[w], place % 64 / 2 + lane() % 4);
      }
    }
  }

  FN Held<S> operator[](int element) const { return spread[element / 4][element % 2]; }
};

/// Finishes eight reductions over rows at once. Each round halves what a lane keeps, which takes 7 shuffles rather than
/// 24, and leaves in `x[0]` the one numbered `lane() / 4`.
template <class T, class Combine>
FN void scatter_across_rows(T* x, Combine combine) {
  UNROLL for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane() & 4 * half;
    UNROLL for (int i = 0; i < half; ++i) {
      x[i] = combine(upper ? x[i + half] : x[i], __shfl_xor_sync(~0U, upper ? x[i] : x[i + half], 4 * half));
    }
  }
}

/// Finishes a reduction among the lanes whose numbers differ only in the bits of `kMask`. All of them get the result.
constexpr int kColumnLanes = 0b00011;
constexpr int kRowLanes = 0b11100;
template <int kMask, class T, class Combine>
FN T across_lanes(T x, Combine combine) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) {
    if (kMask & bit) x = combine(x, __shfl_xor_sync(~0U, x, bit));
  }
  return x;
}
