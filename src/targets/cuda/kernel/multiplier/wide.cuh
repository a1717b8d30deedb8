#pragma once

// Multiplies one stage of float64 or true float32 operands, which ldmatrix does not serve. float64 uses its own
// mma.sync. float32 has no tensor-core instruction, so each thread computes its elements of the same layout with FMAs.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

template <class T>
FN T shared_at(u32 offset) {
  return *reinterpret_cast<const T*>(shared + offset);
}

/// Has the interface of `MmaSyncMultiplier`.
template <class T>
struct WideMultiplier {
  int row;
  u32 b_at;

  FN void start() {}

  template <class Refill, class Done>
  FN void add(T (&sums)[Config::kMmaTiles][kTileColumns / 2], u32 stage, u32 /*next_stage*/, Refill refill, Done done) {
    ROLLED for (int half = 0; half < 2; ++half) refill(half);
    add(sums, stage, stage + b_at);
    done();
  }

  FN void add(f64 (&sums)[Config::kMmaTiles][kTileColumns / 2], u32 a, u32 b) {
    ROLLED for (int slice = 0; slice < 4; ++slice) {
      const auto element = [&](u32 base, int line) {
        return shared_at<f64>(base + swizzled(line + lane() / 4, 2 * slice + lane() % 4 / 2) + lane() % 2 * 8);
      };
      UNROLL for (int c = 0; c < kTileColumns / 8; ++c) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          mma_f64(&sums[r / 2][c * 4 + r % 2 * 2], element(a, row + 8 * r), element(b, 8 * c));
        }
      }
    }
  }

  FN void add(f32 (&sums)[Config::kMmaTiles][kTileColumns / 2], u32 a, u32 b) {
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

}  // namespace kernel
