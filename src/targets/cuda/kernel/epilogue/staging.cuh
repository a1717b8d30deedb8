#pragma once

// Subtiles of arguments and results pass through shared memory, so that global memory sees whole rows. Each warp has
// kSlots slots of its own and needs no barrier wider than itself. A slot holds a subtile of each staged argument, and
// then, in the same place, a subtile of each staged result.

#include "targets/cuda/kernel/epilogue/pair.cuh"
#include "targets/cuda/kernel/epilogue/subtile.cuh"
#include "targets/cuda/kernel/ptx/sm90.cuh"

/// A subtile as TMA lays it out: boxes of 16 rows by up to 128 bytes, swizzled so that no two rows share banks.
template <class S>
struct StagedSubtile {
  static constexpr int kBytes = sizeof(Stored<S>);
  static constexpr int kBoxColumns = Config::kSubtileColumns * kBytes < 128 ? Config::kSubtileColumns : 128 / kBytes;
  static constexpr int kRowBytes = kBoxColumns * kBytes;
  static constexpr bool kByMatrix = kBytes == 2;

  u32 base;

  FN u32 offset(int row, int column) const {
    const u32 plain = row * kRowBytes + column % kBoxColumns * kBytes;
    return base + column / kBoxColumns * 16 * kRowBytes + (plain ^ (row * kRowBytes >> 3 & (kRowBytes - 16)));
  }
  FN u32 pair_offset(int pair) const { return offset(pair % 2 * 8 + lane() / 4, pair / 2 * 8 + lane() % 4 * 2); }
  FN u32 matrix_offset(int pair) const { return offset(lane() % 16, pair * 4 + lane() / 16 * 8); }

  FN Fragment<ComputeType<S>> read() const {
    Fragment<ComputeType<S>> fragment;
    UNROLL for (int first = 0; first < kFragment / 2; first += 4) {
      u32 words[4];
      if constexpr (kByMatrix) load_matrices<false>(words, matrix_offset(first));
      UNROLL for (int i = 0; i < 4; ++i) {
        const Pair<S> pair = kByMatrix ? Pair<S>{{words[i]}} : Pair<S>::at(shared + pair_offset(first + i));
        fragment[2 * (first + i)] = pair[0];
        fragment[2 * (first + i) + 1] = pair[1];
      }
    }
    return fragment;
  }

  template <class T>
  FN void write(const Fragment<T>& fragment) const {
    UNROLL for (int first = 0; first < kFragment / 2; first += 4) {
      u32 words[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const Pair<S> pair = Pair<S>::of(fragment[2 * (first + i)], fragment[2 * (first + i) + 1]);
        words[i] = pair.words.at[0];
        if constexpr (!(kByMatrix && Config::kHasStmatrix)) pair.put(shared + pair_offset(first + i));
      }
      if constexpr (kByMatrix && Config::kHasStmatrix) store_matrices(matrix_offset(first), words);
    }
  }

  /// The warp copies the subtile to `corner`, as far as `rows` and `columns` reach, a `Unit` at a time. Lanes run along
  /// the rows or down the columns, whichever is nearer in memory.
  template <class Unit, bool kDownColumns>
  FN void copy_out(Stored<S>* corner, i64 row_stride, i64 column_stride, int rows, int columns) const {
    constexpr int kUnit = sizeof(Unit) / kBytes;
    constexpr int kLanesPerRow = kDownColumns                           ? 2
                                 : Config::kSubtileColumns / kUnit < 32 ? Config::kSubtileColumns / kUnit
                                                                        : 32;
    const int first_row = kDownColumns ? lane() % 16 : lane() / kLanesPerRow;
    const int first_column = (kDownColumns ? lane() / 16 : lane() % kLanesPerRow) * kUnit;
    corner += first_row * row_stride + first_column * column_stride;
    UNROLL for (int r = 0; r < 16; r += 32 / kLanesPerRow) {
      UNROLL for (int c = 0; c < Config::kSubtileColumns; c += kLanesPerRow * kUnit) {
        if (first_row + r >= min(rows, 16) || first_column + c >= columns) continue;
        *reinterpret_cast<Unit*>(corner + c * column_stride) =
            *reinterpret_cast<const Unit*>(shared + offset(first_row + r, first_column + c));
      }
      corner += 32 / kLanesPerRow * row_stride;
    }
  }

  /// The four lanes that share a row copy it to `start`, as far as `columns` reach, 16 bytes at a time.
  FN void copy_row_out(Stored<S>* start, int row, int columns) const {
    constexpr int kUnit = 16 / kBytes;
    UNROLL for (int first = 0; first < Config::kSubtileColumns; first += 4 * kUnit) {
      const int column = first + lane() % 4 * kUnit;
      if (column >= min(columns, Config::kSubtileColumns)) continue;
      *reinterpret_cast<uint4*>(start + column) = *reinterpret_cast<const uint4*>(shared + offset(row, column));
    }
  }
};

/// A warp's staging slots, which subtiles use in rotation. A `step` numbers the subtiles of a tile, and counts on from
/// one staged epilogue pass into the next.
template <int kStagedPasses, u32 kLoadingPasses, int kLoadedSubtiles>
struct StagingSlots {
  u32 base;
  u32 barriers;
  u32 parities = 0;

  FN static constexpr bool loads(int step) {
    return step / kSubtiles < 32 && (kLoadingPasses >> step / kSubtiles & 1) && step % kSubtiles < kLoadedSubtiles;
  }
  FN u32 slot(int step) const { return base + step % Config::kSlots * Config::kSlotBytes; }
  FN Barrier filled(int step) const { return {barriers + step % Config::kSlots * 8}; }

  /// Loads a tile's first subtiles into the slots, and prefetches the rest into L2. `fetch(step, to_slot)` issues one
  /// step's loads or prefetches.
  template <class Fetch>
  FN void start_loads(Fetch fetch) const {
    if (!elected()) return;
    wait_for_tma_stores<0>();
    UNROLL for (int step = 0; step < kStagedPasses * kSubtiles; ++step) {
      if (loads(step)) fetch(step, step < Config::kSlots);
    }
  }

  /// Waits until a step may use its slot: until its arguments have arrived or, if it loads none, until the previous TMA
  /// store has finished reading the slot.
  FN void open(int step) {
    if (loads(step)) {
      filled(step).wait(parities >> step % Config::kSlots & 1);
      parities ^= 1 << step % Config::kSlots;
    } else if constexpr (Config::kHasTma) {
      // Only the elected lane has stores to wait for, but every lane waits. If the wait is behind a branch, ptxas does
      // all of a subtile's arithmetic first and bunches its stores, which costs 6% at K = 768.
      if (step % kSubtiles == 0) wait_for_tma_stores<0>();
      if (step % kSubtiles >= Config::kSlots) wait_for_tma_stores<Config::kSlots - 1>();
    }
    __syncwarp();
  }

  /// Issues a step's bulk stores, and then the loads of the next step to use its slot.
  template <class Store, class Fetch>
  FN void close(int step, Store store, Fetch fetch) const {
    fence_async_proxy();
    __syncwarp();
    if (!elected()) return;
    store();
    commit_tma_stores();
    if (!loads(step + Config::kSlots)) return;
    wait_for_tma_stores<0>();
    fetch(step + Config::kSlots, true);
  }
};

using Staging = StagingSlots<Config::kStagedPasses, Config::kLoadingPasses, Config::kLoadedSubtiles>;
