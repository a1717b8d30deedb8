#pragma once

// What the visitor trees of every architecture share. The generator has defined Postlude's own math, so that each
// operation means what it does everywhere else.

using postlude_atomics::Atomically;

using TileStride = cute::Stride<int64_t, cute::_1, int64_t>;
using RowStride = cute::Stride<cute::_0, cute::_1, int64_t>;
using ColumnStride = cute::Stride<cute::_1, cute::_0, int64_t>;
using ScalarStride = cute::Stride<cute::_0, cute::_0, int>;

inline TileStride tile_stride(int64_t row, int64_t batch) { return {row, cute::_1(), batch}; }

template <class Stride>
Stride by_batch(int64_t batch) {
  Stride stride;
  cute::get<2>(stride) = batch;
  return stride;
}

constexpr auto kRounding = cutlass::FloatRoundStyle::round_to_nearest;

template <class Element>
constexpr int kAlignment = 128 / cutlass::sizeof_bits<Element>::value;

template <class Element>
Element* at(const void* base, int64_t offset) {
  return static_cast<Element*>(const_cast<void*>(base)) + offset;
}

/// An `Operation` on floats, as a functor that takes CUTLASS's fragments of them too.
template <class Operation>
struct Lifted {
  template <class T>
  struct Functor {
    template <class... Rest>
    FN T operator()(const T& first, const Rest&... rest) const {
      if constexpr (std::is_same_v<T, float>) {
        return Operation::apply(first, rest...);
      } else {
        T result;
        UNROLL for (int i = 0; i < int(T::kElements); ++i) result[i] = Operation::apply(first[i], rest[i]...);
        return result;
      }
    }
  };
};

constexpr int kHelperThreads = 256;

inline unsigned helper_blocks(int64_t points) { return unsigned((points + kHelperThreads - 1) / kHelperThreads); }

static __global__ void fill(float* totals, int64_t count, float identity) {
  const int64_t i = int64_t(blockIdx.x) * kHelperThreads + threadIdx.x;
  if (i < count) totals[i] = identity;
}

/// Launches one of the small kernels that start and finish reductions.
template <class... Parameters>
bool launch_helper(void (*kernel)(Parameters...), int64_t points, void* stream,
                   std::common_type_t<Parameters>... values) {
  void* arguments[] = {&values...};
  return points == 0 || cudaLaunchKernel(reinterpret_cast<const void*>(kernel), helper_blocks(points), kHelperThreads,
                                         arguments, 0, cudaStream_t(stream)) == cudaSuccess;
}

struct Matrix {
  const void* data;
  int64_t line_stride, batch_stride;
};

/// Only SM90 and SM100 have a `source` and a `destination` apart from the tree.
struct Problem {
  int rows, columns, depth, batches;
  Matrix a, b, source, destination;
};
