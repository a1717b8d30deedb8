#pragma once

// The visitor nodes and the kernel that SM90 and SM100 share. Each architecture's header names its schedules and
// descriptors, and then includes this.

namespace visitors = cutlass::epilogue::fusion;

template <class Element, class Staged = LoadDescriptor<Element>>
using TileLoad = visitors::Sm90AuxLoad<Staged::Stages, typename Staged::EpilogueTile, Element, TileStride,
                                       typename Staged::SmemLayoutAtom, typename Staged::CopyOpS2R>;
using Accumulator = visitors::Sm90AccFetch;
template <class Element>
using SourceLoad = visitors::Sm90SrcFetch<Element>;
template <class Element>
using RowLoad = visitors::Sm90RowBroadcast<0, TileShape, Element, float, RowStride>;
template <class Element>
using ColumnLoad = visitors::Sm90ColBroadcast<0, TileShape, Element, float, ColumnStride, 1>;
template <class Element>
using ScalarLoad = visitors::Sm90ScalarBroadcast<Element, ScalarStride>;

template <class Operation>
using Compute = visitors::Sm90Compute<Lifted<Operation>::template Functor, float, float, kRounding>;

template <class Element, class Staged = StoreDescriptor<Element>>
using TileStore = visitors::Sm90AuxStore<Staged::Stages, typename Staged::EpilogueTile, Element, kRounding, TileStride,
                                         typename Staged::SmemLayoutAtom, typename Staged::CopyOpR2S>;
template <class Operation>
using RowReduction =
    visitors::Sm90RowReduction<Lifted<Operation>::template Functor, Lifted<Operation>::template Functor,
                               Atomically<Operation>::template Functor, 0, TileShape, float, float, kRounding,
                               RowStride>;
template <class Operation>
using ColumnReduction =
    visitors::Sm90ColReduction<Lifted<Operation>::template Functor, Lifted<Operation>::template Functor,
                               Atomically<Operation>::template Functor, 0, TileShape, float, float, kRounding,
                               ColumnStride>;
template <class Operation>
using ScalarReduction =
    visitors::Sm90ScalarReduction<Lifted<Operation>::template Functor, Atomically<Operation>::template Functor, float,
                                  float, kRounding, ScalarStride>;

template <class Node, class... Children>
using Tree = visitors::Sm90EVT<Node, Children...>;
template <class Edges, class... Nodes>
using Topological = visitors::Sm90TopologicalVisitor<float, Edges, Nodes...>;

/// The last node, whose value the collective stores. With no destination, CUTLASS takes a type from `ElementAux`.
struct Destination : visitors::Sm90Compute<cutlass::epilogue::thread::Identity, Stored, float, kRounding> {
  using Sm90Compute::Sm90Compute;
  using ElementAux = Stored;
};

template <class Root>
struct Collectives {
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
      cutlass::epilogue::collective::EpilogueTileAuto, Sum, float, ElementSource, cutlass::layout::RowMajor,
      kAlignment<Stored>, ElementDestination, cutlass::layout::RowMajor, kAlignment<Stored>, EpilogueSchedule,
      Root>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, ElementAB, cutlass::layout::RowMajor, kAlignment<ElementAB>,
      ElementAB, LayoutB, kAlignment<ElementAB>, Sum, TileShape, ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      MainloopSchedule>::CollectiveOp;
};

template <class Root>
using GemmWith = cutlass::gemm::device::GemmUniversalAdapter<cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, typename Collectives<Root>::Mainloop, typename Collectives<Root>::Epilogue>>;

template <class Gemm, class TreeArguments>
typename Gemm::Arguments gemm_arguments(const Problem& problem, const TreeArguments& tree) {
  const auto stride = [](const Matrix& x) { return tile_stride(x.line_stride, x.batch_stride); };
  typename Gemm::GemmKernel::StrideB b_stride;
  cute::get<std::is_same_v<LayoutB, cutlass::layout::RowMajor>>(b_stride) = problem.b.line_stride;
  cute::get<2>(b_stride) = problem.b.batch_stride;
  cutlass::KernelHardwareInfo hardware;
  cudaGetDevice(&hardware.device_id);
  cudaDeviceGetAttribute(&hardware.sm_count, cudaDevAttrMultiProcessorCount, hardware.device_id);
  return {cutlass::gemm::GemmUniversalMode::kGemm,
          {problem.rows, problem.columns, problem.depth, problem.batches},
          {at<ElementAB>(problem.a.data, 0), stride(problem.a), at<ElementAB>(problem.b.data, 0), b_stride},
          {tree, at<Stored>(problem.source.data, 0), stride(problem.source), at<Stored>(problem.destination.data, 0),
           stride(problem.destination)},
          hardware};
}

/// The adapter's own `initialize` would have the driver library linked, to fill totals that are already filled.
template <class Gemm>
bool launch(const typename Gemm::Arguments& arguments, void* stream) {
  using Kernel = typename Gemm::GemmKernel;
  if (Gemm::can_implement(arguments) != cutlass::Status::kSuccess ||
      cudaFuncSetAttribute(cutlass::device_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           Kernel::SharedStorageSize) != cudaSuccess) {
    return false;
  }
  typename Kernel::Params parameters = Kernel::to_underlying_arguments(arguments, nullptr);
  return Gemm::run(parameters, cudaStream_t(stream)) == cutlass::Status::kSuccess;
}
