#pragma once

// Sets words to all ones, as a memset would. Unlike a memset, it lets the kernel after it be launched while the one
// before it still runs.

#include "targets/cuda/kernel/scalar.cuh"

struct Words {
  u32* first;
  i64 count;
};

extern "C" __global__ void postlude(const Words words) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < words.count; i += gridDim.x * blockDim.x)
    words.first[i] = ~0U;
}
