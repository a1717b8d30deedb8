#pragma once

// For kernels with no product: the threads of a block that share one point's reductions.

#include "targets/cuda/kernel/ptx/common.cuh"

struct Team {
  int size;     // a power of two
  int spacing;  // between its threads: 1 where terms are neighbours in memory, and else the number of teams

  FN static int over(u32 x, int power_of_two) { return x >> (31 - __clz(power_of_two)); }
  FN int member() const { return over(threadIdx.x, spacing) & (size - 1); }
  FN int number() const { return spacing == 1 ? over(threadIdx.x, size) : threadIdx.x & (spacing - 1); }

  /// Combines the members' values in a fixed tree, and gives each the result. The whole block must call it, with
  /// shared memory for a value from each thread.
  template <class T, class Combine>
  FN T reduce(T value, Combine combine) const {
    if (spacing == 1 && size <= 32) {
      for (int half = size / 2; half > 0; half /= 2) value = combine(value, __shfl_down_sync(~0U, value, half));
      return __shfl_sync(~0U, value, 0, size);
    }
    T* const values = reinterpret_cast<T*>(shared);
    __syncthreads();
    values[threadIdx.x] = value;
    for (int half = size / 2; half > 0; half /= 2) {
      __syncthreads();
      if (member() < half) values[threadIdx.x] = value = combine(value, values[threadIdx.x + half * spacing]);
    }
    __syncthreads();
    return values[threadIdx.x - member() * spacing];
  }
};
