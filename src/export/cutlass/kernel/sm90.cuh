#pragma once

// Hopper's schedules. The generator defines ElementAB, LayoutB, ElementSource, ElementDestination, Stored (which is the
// latter, unless that is void), kTileRows, kTileColumns and kCooperative.

#include "export/cutlass/kernel/common.cuh"

using Architecture = cutlass::arch::Sm90;
using Sum = std::conditional_t<std::is_same_v<ElementAB, int8_t>, int32_t, float>;
using TileShape = cute::Shape<cute::Int<kTileRows>, cute::Int<kTileColumns>, cute::Int<8 * kAlignment<ElementAB>>>;
using ClusterShape = cute::Shape<cute::_2, cute::_1, cute::_1>;
using MainloopSchedule = std::conditional_t<kCooperative, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                                            cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
using EpilogueSchedule = std::conditional_t<kCooperative, cutlass::epilogue::TmaWarpSpecializedCooperative,
                                            cutlass::epilogue::TmaWarpSpecialized>;

namespace descriptors = cutlass::epilogue::collective::detail;
using Descriptor = descriptors::EpilogueDescriptor<TileShape, cutlass::epilogue::collective::EpilogueTileAuto,
                                                   ElementSource, ElementDestination, EpilogueSchedule>;
template <class Element>
using LoadDescriptor = descriptors::AuxLoadDescriptor<Descriptor, TileStride, Element>;
template <class Element>
using StoreDescriptor = descriptors::AuxStoreDescriptor<Descriptor, TileStride, Element>;

#include "export/cutlass/kernel/collective.cuh"
