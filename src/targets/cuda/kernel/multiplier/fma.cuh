#pragma once

// Multiplies one stage of true float32 operands without tensor cores. Each thread computes its elements of their usual
// layout with FMAs.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// The lane whose float32 sums this one computes, which is the one with bits 0 and 2 exchanged. Shared memory serves a
/// 16-byte load twice as fast if lanes that differ only in bit 0, or only in bit 1, want the same address. This makes
/// that true of both operands.
FN int partner_lane() { return (lane() & 0b11010) | (lane() & 1) << 2 | (lane() >> 2 & 1); }

/// Has the interface of `MmaSyncMultiplier`.
template <class T>
struct FmaMultiplier {
  int row;
  u32 b_at;

  FN void start() {}

  FN void finish(Accumulators& sums) {
    UNROLL for (int i = 0; i < Config::kMmaTiles * kTileColumns / 2; ++i) {
      T& sum = sums[i % Config::kMmaTiles][i / Config::kMmaTiles];
      sum = __shfl_sync(~0U, sum, partner_lane());
    }
  }

  template <class Refill, class Done>
  FN void add(T (&sums)[Config::kMmaTiles][kTileColumns / 2], u32 stage, u32 /*next_stage*/, Refill refill, Done done) {
    ROLLED for (int half = 0; half < 2; ++half) refill(half);
    add(sums, stage, stage + b_at);
    done();
  }

  FN void add(f32 (&sums)[Config::kMmaTiles][kTileColumns / 2], u32 a, u32 b) {
    // Each stage is summed apart and then added in, so that a long K loses little to rounding.
    constexpr int kAtOnce = kTileColumns % 64 == 0 && kRows <= 4 ? 16 : kTileColumns % 32 == 0 ? 8 : 4;
    const int partner = partner_lane();
    UNROLL for (int first = 0; first < kTileColumns / 4; first += kAtOnce) {
      f32 partial[kAtOnce][kRows] = {};
      ROLLED for (int chunk = 0; chunk < 8; ++chunk) {
        float4 left[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) left[r] =
            shared_at<float4>(a + (row + 8 * r) * 128 + swizzled(partner / 4, chunk));
        UNROLL for (int c = 0; c < kAtOnce; ++c) {
          const float4 right = shared_at<float4>(b + (first + c) / 2 * 1024 + swizzled(partner % 4 * 2 + c % 2, chunk));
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
