#pragma once

// The loader for a GPU without TMA. All of a block's threads copy a box of `kLines` lines of 128 bytes into shared
// memory. Only the first `lines` lines, and the first `elements` elements of each, are read; the rest are set to zero.
// Either count may be negative, or larger than the box.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"

/// For lines that start on 16 bytes.
template <int kLines, class T>
FN void copy_async(u32 offset, const T* corner, i64 line_stride, int lines, int elements) {
  constexpr int kPerChunk = 16 / sizeof(T);
  constexpr int kLinesAtOnce = Config::kThreads / 8;
  const int first = threadIdx.x / 8;
  const int chunk = threadIdx.x % 8;
  const T* const source = corner + first * line_stride + chunk * kPerChunk;
  const u32 destination = offset + swizzled(first, chunk);
  const auto copy_chunk = [&](int line) {
    cp_async_16_bytes(shared_address(destination + line * 128), source + line * line_stride);
  };
  if (lines >= kLines && elements >= 8 * kPerChunk) {
    UNROLL for (int line = 0; line < kLines; line += kLinesAtOnce) {
      if (line + kLinesAtOnce <= kLines || first + line < kLines) copy_chunk(line);
    }
    return;
  }
  // cp.async can pad a short chunk itself, but it still addresses all 16 bytes, which may pass the end of the buffer.
  ROLLED for (int line = 0; first + line < kLines; line += kLinesAtOnce) {
    const int inside = first + line < lines ? elements - chunk * kPerChunk : 0;
    if (inside >= kPerChunk) {
      copy_chunk(line);
      continue;
    }
    char* const place = shared + destination + line * 128;
    *reinterpret_cast<uint4*>(place) = {};
    ROLLED for (int i = 0; i < inside; ++i) memcpy(place + i * sizeof(T), source + line * line_stride + i, sizeof(T));
  }
}

/// The same with plain loads, for when cp.async is switched off.
template <int kLines, class T>
FN void copy_elements(u32 offset, const T* corner, i64 line_stride, int lines, int elements) {
  constexpr int kPerChunk = 16 / sizeof(T);
  ROLLED for (int i = threadIdx.x; i < kLines * 8 * kPerChunk; i += Config::kThreads) {
    const int line = i / (8 * kPerChunk);
    const int element = i % (8 * kPerChunk);
    reinterpret_cast<T*>(shared + offset + swizzled(line, element / kPerChunk))[element % kPerChunk] =
        line < lines && element < elements ? corner[line * line_stride + element] : T(0);
  }
}
