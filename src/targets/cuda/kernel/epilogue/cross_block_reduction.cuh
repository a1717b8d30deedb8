#pragma once

// Finishes a reduction along rows that are wider than a tile, through a buffer in global memory. (A cluster as wide as
// a row would leave multiprocessors idle.) Each tile publishes its partial result, and then polls for the others'.
//
// The host fills the buffer with kUnwritten before each launch. The launch is cooperative, so every block is resident,
// and waiting for another cannot deadlock.

#include "targets/cuda/kernel/tile.cuh"

constexpr u32 kUnwritten = ~0U;

/// A partial result, encoded in words that never equal kUnwritten. A reader can thus tell from each word whether it has
/// been written, and no flag or fence is needed.
template <class T>
struct Partial {
  static constexpr int kWords = kSame<T, f32> ? 1 : sizeof(T) / 2;
  using Bits = Either<sizeof(T) == 8, u64, u32>;

  u32 words[kWords];

  FN static u32* place(u32* buffer, int tile, int word) { return buffer + (tile * kWords + word) * 32 + lane(); }

  FN static Partial of(T value) {
    Partial partial;
    const Bits bits = reinterpret<Bits>(value);
    // A float32 whose bits equal kUnwritten is a NaN, so another NaN can replace it. Other types put 16 bits in a word.
    UNROLL for (int w = 0; w < kWords; ++w) partial.words[w] =
        kWords == 1 ? min(u32(bits), kUnwritten - 1) : u16(bits >> 16 * w);
    return partial;
  }

  FN T value() const {
    Bits bits = 0;
    UNROLL for (int w = 0; w < kWords; ++w) bits |= Bits(words[w]) << 16 * w;
    return reinterpret<T>(bits);
  }
};

/// `buffer` has 32 partial results for each tile of the row, and this tile is number `mine`. Four neighbouring lanes
/// share up to four rows, and each writes one. `resident` has kRows values, or one if it is the same in every row.
template <class T, class Resident>
FN void publish_partial(const Resident& resident, u32* buffer, int mine) {
  const T* const rows = reinterpret_cast<const T*>(&resident);
  T own = rows[0];
  UNROLL for (int r = 1; r < sizeof(Resident) / sizeof(T); ++r) own = where(lane() % 4 == r, rows[r], own);
  UNROLL for (int w = 0; w < Partial<T>::kWords; ++w) {
    asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(Partial<T>::place(buffer, mine, w)),
                 "r"(Partial<T>::of(own).words[w])
                 : "memory");
  }
}

/// Waits for the partials of all `peers` tiles. Every tile combines them in the same order, and so gets the same bits.
template <class T, class Resident, class Combine>
FN void combine_partials(Resident& resident, u32* buffer, int peers, T identity, Combine combine) {
  constexpr int kCount = sizeof(Resident) / sizeof(T);
  T* const rows = reinterpret_cast<T*>(&resident);
  constexpr int kWords = Partial<T>::kWords;
  // Narrow tiles have many peers, and also the registers to read more of them in one round trip.
  constexpr int kInFlight = (kWords == 1 ? 8 : 2) * (Config::kMmaTiles * kTileColumns <= 64 ? 4 : 1);
  T total = identity;
  ROLLED for (int first = 0; first < peers; first += kInFlight) {
    Partial<T> partials[kInFlight];
    while (true) {
      u32 highest = 0;
      UNROLL for (int i = 0; i < kInFlight * kWords; ++i) {
        u32& word = partials[i / kWords].words[i % kWords];
        asm volatile("ld.relaxed.gpu.b32 %0, [%1];"
                     : "=r"(word)
                     : "l"(Partial<T>::place(buffer, min(first + i / kWords, peers - 1), i % kWords))
                     : "memory");
        highest = max(highest, word);
      }
      if (!__any_sync(~0U, highest == kUnwritten)) break;
      __nanosleep(200);  // polling without a pause slows the other warpgroup's product
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) total = first + i < peers ? combine(total, partials[i].value()) : total;
  }
  UNROLL for (int r = 0; r < kCount; ++r) rows[r] = __shfl_sync(~0U, total, r, 4);
}
