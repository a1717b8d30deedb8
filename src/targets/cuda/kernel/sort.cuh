#pragma once

// What a scatter needs to know about its keys; see `KeyIndex` in src/lowering/stage.hpp. `key_of(point)` computes a
// key, which is negative if the point is left out. Loops that stride by the whole grid count in u32, because their last
// step may pass the largest int.

#include "targets/cuda/kernel/ptx/common.cuh"
#include "targets/cuda/kernel/sort_sizes.hpp"

/// Reads what another block has written, which this multiprocessor's L1 cache may hold an older copy of.
FN int load_fresh(const int* address) { return __ldcg(address); }

/// With several blocks, `writers` has been filled with -1 already. Integer maxima give one answer in any order.
template <class KeyOf>
FN void find_last_writers(int count, int key_count, int* writers, KeyOf key_of) {
  if (gridDim.x == 1) {
    for (int key = threadIdx.x; key < key_count; key += kSortThreads) writers[key] = -1;
    __syncthreads();
  }
  for (u32 point = blockIdx.x * kSortThreads + threadIdx.x; point < count; point += gridDim.x * kSortThreads) {
    const int key = key_of(point);
    if (key >= 0) atomicMax(writers + key, int(point));
  }
}

/// A stable radix sort, from the lowest digit up. Each warp takes one run of the points, in order, so the time does not
/// depend on how the keys are spread. All blocks must be resident.
struct Sort {
  int count;
  int key_count;
  int* ranges;
  int* order;
  int* keys;
  int* spare;         // for another copy of the keys and the order, as each pass reads one and writes the other
  int* block_counts;  // of each digit in each block
  u32* arrivals;      // starts as all ones, and is not used if there is one block
  u32 barriers = 0;

  static constexpr int kBatch = 4;  // keys that a lane loads at once

  template <class KeyOf>
  FN void run(KeyOf key_of) {
    const int thread = blockIdx.x * kSortThreads + threadIdx.x, threads = gridDim.x * kSortThreads;
    for (u32 key = thread; key < key_count; key += threads) reinterpret_cast<int2*>(ranges)[key] = {0, 0};
    const int passes = max((32 - __clz(key_count - 1) + kDigitBits - 1) / kDigitBits, 1);
    // The last pass must write to `order`.
    const bool is_odd = passes % 2 != 0;
    Copy from{keys, is_odd ? spare : order}, to{spare + count, is_odd ? order : spare};

    // Each lane stores the very keys that it reads in the first pass, so no barrier is needed between.
    const Run own = run_of(count);
    for (int point = own.first + lane(); point < own.end; point += 32) from.keys[point] = key_of(point);

    int size = count;
    ROLLED for (int pass = 0; pass < passes; ++pass) {
      size = sort_by_digit(from, to, size, pass);
      wait_for_all_blocks();
      const Copy written = to;
      to = from, from = written;
    }
    for (u32 place = thread; place < size; place += threads) {
      const int key = load_fresh(from.keys + place);
      const int before = place > 0 ? load_fresh(from.keys + place - 1) : -1;
      const int after = place + 1 < size ? load_fresh(from.keys + place + 1) : -1;
      if (key != before) ranges[2 * i64(key)] = place;
      if (key != after) ranges[2 * i64(key) + 1] = place + 1;
    }
  }

 private:
  struct Copy {
    int* keys;
    int* order;
  };
  struct Run {
    int first, end;
  };

  FN static int* counts_of(int warp) { return reinterpret_cast<int*>(shared) + warp * kDigits; }

  FN static Run run_of(int size) {
    const int warps = gridDim.x * kSortWarps, each = (size + warps - 1) / warps;
    const int first = min((blockIdx.x * kSortWarps + warp_index()) * each, size);
    return {first, min(first + each, size)};
  }

  FN void wait_for_all_blocks() {
    __syncthreads();
    if (gridDim.x == 1) return;
    ++barriers;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1U);
      while (*static_cast<volatile u32*>(arrivals) + 1 < barriers * gridDim.x) {
      }
      __threadfence();
    }
    __syncthreads();
  }

  /// The lanes that have the same digit, which may also be `kDigits`. This uses ballots, because the time of
  /// `match.any` grows with the number of different digits.
  FN static u32 lanes_with(int digit) {
    u32 lanes = ~0U;
    UNROLL for (int bit = 0; bit <= kDigitBits; ++bit) {
      const bool is_set = digit >> bit & 1;
      lanes &= __ballot_sync(~0U, is_set) ^ (is_set ? 0 : ~0U);
    }
    return lanes;
  }

  /// Takes a warp's keys in order, and adds each to the warp's count for its digit. With `kMoves`, the counts start as
  /// the places where the warp's keys go, and each key moves to the count that it finds.
  template <bool kMoves>
  FN static void count_digits(const Copy& from, const Copy& to, int size, int pass) {
    const Run own = run_of(size);
    int* const counts = counts_of(warp_index());
    for (int first = own.first; first < own.end; first += kBatch * 32) {
      int batch[kBatch], points[kBatch];
      UNROLL for (int j = 0; j < kBatch; ++j) {
        const int place = first + j * 32 + lane();
        batch[j] = place < own.end ? load_fresh(from.keys + place) : -1;
        points[j] = kMoves && pass > 0 && place < own.end ? load_fresh(from.order + place) : place;
      }
      UNROLL for (int j = 0; j < kBatch; ++j) {
        const bool is_kept = batch[j] >= 0;
        const int digit = is_kept ? batch[j] >> pass * kDigitBits & (kDigits - 1) : kDigits;
        const u32 peers = lanes_with(digit);
        const int rank = __popc(peers & ((1U << lane()) - 1));
        const int start = is_kept ? counts[digit] : 0;
        __syncwarp();
        if (is_kept && rank == 0) counts[digit] = start + __popc(peers);
        __syncwarp();
        if (kMoves && is_kept) to.keys[start + rank] = batch[j], to.order[start + rank] = points[j];
      }
    }
  }

  /// Turns each warp's counts into the places where its keys go, and returns how many keys all warps have.
  FN int find_places() {
    const int digit = threadIdx.x;
    const bool has_digit = digit < kDigits;
    int total = 0, in_earlier_blocks = 0;
    if (has_digit) {
      for (int warp = 0; warp < kSortWarps; ++warp) total += counts_of(warp)[digit];
    }
    if (gridDim.x > 1) {
      if (has_digit) block_counts[blockIdx.x * kDigits + digit] = total;
      wait_for_all_blocks();
      total = 0;
      if (has_digit) {
        _Pragma("unroll 16") for (int block = 0; block < gridDim.x; ++block) {
          const int theirs = load_fresh(block_counts + block * kDigits + digit);
          total += theirs;
          in_earlier_blocks += block < blockIdx.x ? theirs : 0;
        }
      }
    }
    int running = total;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0U, running, distance);
      if (lane() >= distance) running += earlier;
    }
    int* const warp_totals = counts_of(kSortWarps);
    const int own_warp = warp_index();
    if (lane() == 31) warp_totals[own_warp] = running;
    __syncthreads();
    int place = running - total + in_earlier_blocks, all = 0;
    UNROLL for (int warp = 0; warp < kDigits / 32; ++warp) {
      all += warp_totals[warp];
      place += warp < own_warp ? warp_totals[warp] : 0;
    }
    if (has_digit) {
      for (int warp = 0; warp < kSortWarps; ++warp) {
        const int theirs = counts_of(warp)[digit];
        counts_of(warp)[digit] = place;
        place += theirs;
      }
    }
    __syncthreads();
    return all;
  }

  /// Returns how many keys are left, which after the first pass is all of them.
  FN int sort_by_digit(const Copy& from, const Copy& to, int size, int pass) {
    int* const counts = counts_of(warp_index());
    for (int digit = lane(); digit < kDigits; digit += 32) counts[digit] = 0;
    __syncwarp();
    count_digits<false>(from, to, size, pass);
    __syncthreads();
    const int kept = find_places();
    count_digits<true>(from, to, size, pass);
    return kept;
  }
};
