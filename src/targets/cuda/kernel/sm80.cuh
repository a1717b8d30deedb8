#pragma once

// The mainloop for every GPU since Ampere: a block to a tile, a ring of stages filled by cp.async, and mma.sync.
// True float32 has no tensor-core instruction, and is multiplied thread by thread into the same layout.

#include "targets/cuda/kernel/schedule.cuh"

namespace kernel {

constexpr int kStageBytes = (kTileRows + kAcross * kTileColumns) * 128;

// Each of these adds a 16 x 8 product over 32 bytes of K to four sums.

#define POSTLUDE_MMA(shape_and_types, constraint)                                                           \
  asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

FN void mma(i32* sums, const u32* a, const u32* b) { POSTLUDE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r"); }

FN void mma(f32* sums, const u32* a, const u32* b) {
  if constexpr (kSame<Operand, bf16>) {
    POSTLUDE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<Operand, f16>) {
    POSTLUDE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    POSTLUDE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  }
}

/// Loads 16 lines by 32 bytes of K as four 8 x 8 matrices. `kLinesFirst` says which way the matrices are numbered.
template <bool kDepthMajor, bool kLinesFirst>
FN void load_operand(u32* r, u32 base, int first_line, int slice) {
  const u32 line_half = kLinesFirst ? lane() / 8 % 2 : lane() / 16;
  const u32 depth_half = kLinesFirst ? lane() / 16 : lane() / 8 % 2;
  // The swizzle is an exclusive or, so each address is one of a few that depend on the lane, plus a constant.
  if constexpr (kDepthMajor) {
    load_matrices<false>(r, base + (swizzled(8 * line_half + lane() % 8, depth_half) ^ slice * 32) + first_line * 128);
  } else {
    const u32 first = first_line;
    load_matrices<true>(r, base + (swizzled(8 * depth_half + lane() % 8, line_half) ^ first % 64 * 2) +
                               first / 64 * 8192 + slice * 2048);
  }
  // The tensor cores would truncate.
  UNROLL for (int i = 0; kSame<Operand, f32> && i < 4;
              ++i) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r[i]) : "f"(reinterpret<f32>(r[i])));
}

template <class T>
FN T shared_at(u32 offset) {
  return *reinterpret_cast<const T*>(shared + offset);
}

/// Both multipliers add one stage's product to the sums. Each calls `done` once it has read the stage, and `done`
/// returns when the next stage has landed. Before that it calls `refill(half)` at the start of each half of its work.
template <class T>
struct TensorCoreMultiplier {
  int row;   // the warp's first
  u32 b_at;  // where its columns lie in a stage
  // Operands are loaded ahead, and across the end of a stage too, so that no mma waits for shared memory.
  static constexpr int kPieces = kTileColumns / 16;  // of B, in each of a stage's four slices
  static constexpr int kAhead = kPieces < 4 ? kPieces : 4;
  u32 left[2][kSlabs][4];
  u32 right[kAhead][4];

  FN void load_left(u32 stage, int slice) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      load_operand<kDepthMajorA, true>(left[slice % 2][slab], stage, row + 16 * slab, slice);
    }
  }

  FN void load_right(u32 stage, int piece) {
    load_operand<kDepthMajorB, false>(right[piece % kAhead], stage + b_at, piece % kPieces * 16, piece / kPieces);
  }

  FN void start() {
    load_left(0, 0);
    UNROLL for (int piece = 0; piece < kAhead; ++piece) load_right(0, piece);
  }

  template <class Refill, class Done>
  FN void add(T (&sums)[kSlabs][kTileColumns / 2], u32 stage, u32 next_stage, Refill refill, Done done) {
    UNROLL for (int piece = 0; piece < 4 * kPieces; ++piece) {
      if (piece % (2 * kPieces) == 0) refill(piece / (2 * kPieces));
      const int ahead = (piece + kAhead) % (4 * kPieces);
      if (ahead == 0) {
        done();
        stage = next_stage;
      }
      if (ahead % kPieces == 0) load_left(stage, ahead / kPieces);
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        mma(&sums[i / 2][piece % kPieces * 8 + i % 2 * 4], left[piece / kPieces % 2][i / 2],
            right[piece % kAhead] + i % 2 * 2);
      }
      load_right(stage, ahead);
    }
  }
};

template <class T>
struct WideMultiplier {
  int row;
  u32 b_at;

  FN void start() {}

  template <class Refill, class Done>
  FN void add(T (&sums)[kSlabs][kTileColumns / 2], u32 stage, u32 /*next_stage*/, Refill refill, Done done) {
    ROLLED for (int half = 0; half < 2; ++half) refill(half);
    add(sums, stage, stage + b_at);
    done();
  }

  FN void add(f64 (&sums)[kSlabs][kTileColumns / 2], u32 a, u32 b) {
    ROLLED for (int slice = 0; slice < 4; ++slice) {
      const auto element = [&](u32 base, int line) {
        return shared_at<f64>(base + swizzled(line + lane() / 4, 2 * slice + lane() % 4 / 2) + lane() % 2 * 8);
      };
      UNROLL for (int c = 0; c < kTileColumns / 8; ++c) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          f64* const pair = &sums[r / 2][c * 4 + r % 2 * 2];
          asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
              : "+d"(pair[0]), "+d"(pair[1])
              : "d"(element(a, row + 8 * r)), "d"(element(b, 8 * c)));
        }
      }
    }
  }

  FN void add(f32 (&sums)[kSlabs][kTileColumns / 2], u32 a, u32 b) {
    // Each stage is summed apart and then added in, so that a long K loses little to rounding.
    constexpr int kAtOnce = kTileColumns % 64 == 0 ? 16 : 4;
    UNROLL for (int first = 0; first < kTileColumns / 4; first += kAtOnce) {
      f32 partial[kAtOnce][kRows] = {};
      ROLLED for (int chunk = 0; chunk < 8; ++chunk) {
        float4 left[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) left[r] =
            shared_at<float4>(a + swizzled(row + 8 * r + lane() / 4, chunk));
        UNROLL for (int c = 0; c < kAtOnce; ++c) {
          const float4 right = shared_at<float4>(b + (first + c) / 2 * 1024 + swizzled(lane() % 4 * 2 + c % 2, chunk));
          UNROLL for (int r = 0; r < kRows; ++r) {
            f32& sum = partial[c][r];
            sum = fmaf(left[r].w, right.w,
                       fmaf(left[r].z, right.z, fmaf(left[r].y, right.y, fmaf(left[r].x, right.x, sum))));
          }
        }
      }
      UNROLL for (int c = 0; c < kAtOnce; ++c) {
        UNROLL for (int r = 0; r < kRows; ++r) sums[r / 2][(first + c) / 2 * 4 + r % 2 * 2 + c % 2] += partial[c][r];
      }
    }
  }
};

constexpr bool kWide = kSame<Operand, f64> || (kSame<Operand, f32> && !kTf32);
using Multiplier = Either<kWide, WideMultiplier<Sum>, TensorCoreMultiplier<Sum>>;

FN void wait_for_stage() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
  __syncthreads();
}

// Unless one block is said to be enough, ptxas may spill to fit another.
extern "C" __global__ void __launch_bounds__(kThreads, 1) postlude(const __grid_constant__ Parameters p) {
  const int warp = warp_index();
  wait_for_previous_kernel();
  RowGroupCursor cursor;
  const Tile block = locate(p, cursor, blockIdx.x, 0, 0);
  if (!block.exists) return;
  const Tile tile = locate(p, cursor, blockIdx.x, 0, warp);
  const int steps = tile.is_zero ? 0 : p.steps;
  // Every step commits a group, if an empty one, so that the count to wait for never changes.
  const auto fetch = [&](int step) {
    if (step < steps) load_operands(p, block, step, step % kStages * kStageBytes);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  ROLLED for (int step = 0; step < kStages - 1; ++step) fetch(step);
  Epilogue epilogue;
  epilogue.fetch_vectors(p, tile);

  Accumulators sums = {};
  Multiplier multiplier{warp % kTileWarps * kSlabs * 16, u32(kTileRows + warp / kTileWarps * kTileColumns) * 128};
  wait_for_stage();
  multiplier.start();
  ROLLED for (int step = 0; step < steps; ++step) {
    // Warps that share a tensor core refill the last stage at different times, so that one of them keeps it busy.
    const auto refill = [&](int half) {
      if (half == (warp / 4)) fetch(step + kStages - 1);
    };
    multiplier.add(sums, step % kStages * kStageBytes, (step + 1) % kStages * kStageBytes, refill,
                   [] { wait_for_stage(); });
  }
  __syncthreads();  // the staging slots lie over the ring
  Staging staging{u32(kStagingAt + warp * kSlots * kSlotBytes), 0};
  epilogue.run(p, tile, staging, sums);
}

}  // namespace kernel
