#pragma once

// How a block without TMA brings a box of an operand into shared memory: lines of 128 bytes, under the same swizzle
// as TMA's, with zeros beyond the first `lines` lines and `elements` elements of each.

#include "backends/cuda/kernel/tile.cuh"

FN u32 swizzled(u32 line, u32 chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

template <int kLines, class T>
FN void copy_async(u32 offset, const T* corner, i64 line_stride, int lines, int elements) {
  constexpr int kPerChunk = 16 / sizeof(T);
  const int first = threadIdx.x / 8;
  const int chunk = threadIdx.x % 8;
  const T* const source = corner + first * line_stride + chunk * kPerChunk;
  const u32 destination = shared_address(offset + swizzled(first, chunk));
  constexpr int kLinesAtOnce = kThreads / 8;
  // A copy that may be cut short takes a dozen more instructions, so boxes inside the matrix have a loop of their own.
  if (lines >= kLines && elements >= 8 * kPerChunk) {
    UNROLL for (int line = 0; line < kLines; line += kLinesAtOnce) {
      if (line + kLinesAtOnce > kLines && first + line >= kLines) break;
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(destination + line * 128),
                   "l"(source + line * line_stride)
                   : "memory");
    }
    return;
  }
  const int bytes = max(0, min(elements - chunk * kPerChunk, kPerChunk)) * sizeof(T);
  ROLLED for (int line = 0; first + line < kLines; line += kLinesAtOnce) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination + line * 128),
                 "l"(source + line * line_stride), "r"(first + line < lines ? bytes : 0)
                 : "memory");
  }
}

template <int kLines, class T>
FN void copy_elements(u32 offset, const T* corner, i64 line_stride, int lines, int elements) {
  constexpr int kPerChunk = 16 / sizeof(T);
  ROLLED for (int i = threadIdx.x; i < kLines * 8 * kPerChunk; i += kThreads) {
    const int line = i / (8 * kPerChunk);
    const int element = i % (8 * kPerChunk);
    reinterpret_cast<T*>(shared + offset + swizzled(line, element / kPerChunk))[element % kPerChunk] =
        line < lines && element < elements ? corner[line * line_stride + element] : T(0);
  }
}
