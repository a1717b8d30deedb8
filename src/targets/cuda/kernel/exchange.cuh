#pragma once

// Tiles that share rows complete a reduction along them through a mailbox in global memory: a cluster as wide as a row
// would leave multiprocessors idle. The host fills the mailbox with kUnposted before each launch, and the launch is
// cooperative, so every tile that is waited for does run.

#include "targets/cuda/kernel/tile.cuh"

constexpr u32 kUnposted = ~0U;

/// A value as words that are never kUnposted, so that each word is its own flag and needs no fence.
template <class T>
struct Letter {
  static constexpr int kWords = kSame<T, f32> ? 1 : sizeof(T) / 2;
  using Bits = Either<sizeof(T) == 8, u64, u32>;

  u32 words[kWords];

  FN static u32* place(u32* box, int tile, int word) { return box + (tile * kWords + word) * 32 + lane(); }

  FN static Letter of(T value) {
    Letter letter;
    const Bits bits = reinterpret<Bits>(value);
    // The one float that is all ones is a NaN, and so is its neighbour.
    UNROLL for (int w = 0; w < kWords; ++w) letter.words[w] =
        kWords == 1 ? min(u32(bits), kUnposted - 1) : u16(bits >> 16 * w);
    return letter;
  }

  FN T value() const {
    Bits bits = 0;
    UNROLL for (int w = 0; w < kWords; ++w) bits |= Bits(words[w]) << 16 * w;
    return reinterpret<T>(bits);
  }
};

/// `box` has a line of 32 letters for each tile, and `mine` is this tile's. Each lane of a quad takes one of the quad's
/// rows. `resident` has kRows values, or one for what is the same in every row.
template <class T, class Resident>
FN void post_letter(const Resident& resident, u32* box, int mine) {
  const T* const rows = reinterpret_cast<const T*>(&resident);
  T own = rows[0];
  UNROLL for (int r = 1; r < sizeof(Resident) / sizeof(T); ++r) own = where(lane() % 4 == r, rows[r], own);
  UNROLL for (int w = 0; w < Letter<T>::kWords; ++w) {
    asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(Letter<T>::place(box, mine, w)), "r"(Letter<T>::of(own).words[w])
                 : "memory");
  }
}

/// Waits for the letters of all `peers` tiles. Every tile combines them in the same order, and so gets the same bits.
template <class T, class Resident, class Combine>
FN void collect(Resident& resident, u32* box, int peers, T identity, Combine combine) {
  constexpr int kCount = sizeof(Resident) / sizeof(T);
  T* const rows = reinterpret_cast<T*>(&resident);
  constexpr int kWords = Letter<T>::kWords;
  constexpr int kInFlight = kWords == 1 ? 8 : 2;
  T total = identity;
  ROLLED for (int first = 0; first < peers; first += kInFlight) {
    Letter<T> letters[kInFlight];
    while (true) {
      u32 highest = 0;
      UNROLL for (int i = 0; i < kInFlight * kWords; ++i) {
        u32& word = letters[i / kWords].words[i % kWords];
        asm volatile("ld.relaxed.gpu.b32 %0, [%1];"
                     : "=r"(word)
                     : "l"(Letter<T>::place(box, min(first + i / kWords, peers - 1), i % kWords))
                     : "memory");
        highest = max(highest, word);
      }
      if (!__any_sync(~0U, highest == kUnposted)) break;
      __nanosleep(200);  // polling without a pause slows the other warpgroup's product
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) total = first + i < peers ? combine(total, letters[i].value()) : total;
  }
  UNROLL for (int r = 0; r < kCount; ++r) rows[r] = __shfl_sync(~0U, total, r, 4);
}
