#pragma once

// Blackwell's schedules, with one multiprocessor to a tile. The generator defines what it does for SM90.

#include "export/cutlass/kernel/common.cuh"

using Architecture = cutlass::arch::Sm100;
using Sum = std::conditional_t<std::is_same_v<ElementAB, int8_t>, int32_t, float>;
using TileShape = cute::Shape<cute::Int<kTileRows>, cute::Int<kTileColumns>, cute::Int<8 * kAlignment<ElementAB>>>;
using ClusterShape = cute::Shape<cute::_2, cute::_1, cute::_1>;
using MainloopSchedule = cutlass::gemm::KernelTmaWarpSpecialized1SmSm100;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized1Sm;

namespace descriptors = cutlass::epilogue::collective::detail;
using Descriptor =
    descriptors::Sm100EpilogueDescriptor<cutlass::arch::OpClassTensorOp, TileShape,
                                         cutlass::epilogue::collective::EpilogueTileAuto, Sum, ElementSource,
                                         ElementDestination, EpilogueSchedule, TileStride, TileStride, false, false>;
template <class Element>
using LoadDescriptor = descriptors::Sm100AuxLoadDescriptor<Descriptor, TileStride, Element>;
template <class Element>
using StoreDescriptor = descriptors::Sm100AuxStoreDescriptor<Descriptor, TileStride, Element>;

#include "export/cutlass/kernel/collective.cuh"
