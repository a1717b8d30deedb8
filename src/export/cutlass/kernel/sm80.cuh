#pragma once

// Ampere's visitor nodes and kernel. The generator defines ElementAB, LayoutB, kTileRows and kTileColumns.

#include "export/cutlass/kernel/common.cuh"

namespace visitors = cutlass::epilogue::threadblock;

using Sum = std::conditional_t<std::is_same_v<ElementAB, int8_t>, int32_t, float>;
using BlockShape = cutlass::gemm::GemmShape<kTileRows, kTileColumns, 4 * kAlignment<ElementAB>>;
using WarpShape = cutlass::gemm::GemmShape<64, 64, BlockShape::kK>;
using InstructionShape = cutlass::gemm::GemmShape<16, 8, 2 * kAlignment<ElementAB>>;
// A thread has eight columns at a time, whatever their type.
using ThreadMap = visitors::OutputTileThreadLayout<BlockShape, WarpShape, cutlass::half_t, 8>;

using Accumulator = visitors::VisitorAccFetch;
template <class Element>
using TileLoad = visitors::VisitorAuxLoad<ThreadMap, Element, TileStride>;
template <class Element>
using RowLoad = visitors::VisitorRowBroadcast<ThreadMap, Element, RowStride, false>;
template <class Element>
using ColumnLoad = visitors::VisitorColBroadcast<ThreadMap, Element, ColumnStride, false>;
template <class Element>
using ScalarLoad = visitors::VisitorScalarBroadcast<Element, ScalarStride>;

template <class Operation>
using Compute = visitors::VisitorCompute<Lifted<Operation>::template Functor, float, float, kRounding>;

template <class Element>
using TileStore = visitors::VisitorAuxStore<ThreadMap, Element, kRounding, TileStride>;
template <class Operation>
using RowReduction =
    visitors::VisitorRowReduction<Lifted<Operation>::template Functor, Atomically<Operation>::template Functor,
                                  ThreadMap, float, float, kRounding, RowStride>;
template <class Operation>
using ColumnReduction =
    visitors::VisitorColReduction<Lifted<Operation>::template Functor, Atomically<Operation>::template Functor,
                                  ThreadMap, float, float, kRounding, ColumnStride>;

/// CUTLASS's scalar reduction has every lane of a warp add the warp's whole sum, which would count it 32 times.
template <class Operation>
struct OnceAWarp {
  template <class T>
  struct Functor {
    FN void operator()(float* total, float term) const {
      if (threadIdx.x % 32 == 0) postlude_atomics::Combine<Operation>()(total, term);
    }
  };
};
template <class Operation>
using ScalarReduction =
    visitors::VisitorScalarReduction<Lifted<Operation>::template Functor, OnceAWarp<Operation>::template Functor,
                                     ThreadMap, float, float, kRounding, ScalarStride>;

template <class Node, class... Children>
using Tree = visitors::Sm80EVT<Node, Children...>;
template <class Edges, class... Nodes>
using Topological = visitors::Sm80TopologicalVisitor<float, Edges, Nodes...>;

template <class Root>
using GemmWith = cutlass::gemm::device::GemmUniversalAdapter<typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
    ElementAB, cutlass::layout::RowMajor, cutlass::ComplexTransform::kNone, kAlignment<ElementAB>, ElementAB, LayoutB,
    cutlass::ComplexTransform::kNone, kAlignment<ElementAB>, cutlass::half_t, cutlass::layout::RowMajor, 8, Sum, float,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, BlockShape, WarpShape, InstructionShape, Root,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, 4,
    std::conditional_t<std::is_same_v<Sum, float>, cutlass::arch::OpMultiplyAdd,
                       cutlass::arch::OpMultiplyAddSaturate>>::GemmKernel>;

template <class Gemm, class TreeArguments>
typename Gemm::Arguments gemm_arguments(const Problem& problem, const TreeArguments& tree) {
  const int64_t unused = 0;
  return {cutlass::gemm::GemmUniversalMode::kBatched,
          {problem.rows, problem.columns, problem.depth},
          problem.batches,
          tree,
          problem.a.data,
          problem.b.data,
          nullptr,
          nullptr,
          problem.a.batch_stride,
          problem.b.batch_stride,
          unused,
          unused,
          problem.a.line_stride,
          problem.b.line_stride,
          unused,
          unused};
}

template <class Gemm>
bool launch(const typename Gemm::Arguments& arguments, void* stream) {
  return Gemm()(arguments, nullptr, cudaStream_t(stream)) == cutlass::Status::kSuccess;
}
