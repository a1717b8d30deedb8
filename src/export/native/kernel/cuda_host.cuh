#pragma once

// Launches kernels through the CUDA runtime alone, so that nothing else need be linked.

#include <cuda.h>
#include <cuda_runtime.h>

#include "export/native/kernel/arguments.hpp"

#pragma nv_diag_suppress 177, 550, 186, 940  // what one kernel leaves unused of the text that all of them share

namespace {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct TensorMapArguments {
  int type, rank, swizzle, promotion;
  i64 extents[5], strides[5], box[5];
};

/// Does nothing more once anything has failed.
struct Launcher {
  void* stream;
  postlude_status status = POSTLUDE_OK;

  bool succeeded(int code) {
    if (code != 0) status = POSTLUDE_TARGET_ERROR;
    return status == POSTLUDE_OK;
  }

  Argument constant(const void* symbol) {
    void* address = nullptr;
    succeeded(cudaGetSymbolAddress(&address, symbol));
    return as_argument(address);
  }

  void encode(void* map, Argument address, const TensorMapArguments& given) {
    static const auto function = [] {
      void* found = nullptr;
#if CUDART_VERSION >= 12050
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    // The driver needs a context, which a new thread does not have until the runtime binds one.
    int device = 0;
    if (!succeeded(function == nullptr || cudaGetDevice(&device) != 0 || cudaSetDevice(device) != 0)) return;
    cuuint64_t extents[5], strides[5];
    cuuint32_t box[5], steps[5];
    for (int i = 0; i < 5; ++i) {
      extents[i] = given.extents[i], strides[i] = given.strides[i], box[i] = cuuint32_t(given.box[i]), steps[i] = 1;
    }
    succeeded(function(static_cast<CUtensorMap*>(map), CUtensorMapDataType(given.type), given.rank,
                       reinterpret_cast<void*>(address), extents, strides + 1, box, steps,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(given.swizzle),
                       CUtensorMapL2promotion(given.promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  }

  void fill_with_ones(Argument address, i64 words) {
    if (status != POSTLUDE_OK) return;
    succeeded(cudaMemsetAsync(reinterpret_cast<void*>(address), 0xFF, 4 * words, cudaStream_t(stream)));
  }

  /// `together` is for blocks that wait for each other, and so must all be resident.
  template <class Parameters>
  void launch(void (*kernel)(Parameters), Parameters& parameters, i64 blocks, i64 cluster_blocks, i64 threads,
              i64 shared_bytes, bool together) {
    cudaFuncAttributes compiled{};
    if (status != POSTLUDE_OK || !succeeded(cudaFuncGetAttributes(&compiled, kernel))) return;
    if (shared_bytes > compiled.maxDynamicSharedSizeBytes &&
        !succeeded(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_bytes)))) {
      return;
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (together) {
      attributes[count].id = cudaLaunchAttributeCooperative;
      attributes[count++].val.cooperative = 1;
    } else if (compiled.ptxVersion >= 90) {
      // Only code that was compiled for Hopper or later waits for the kernel before it, and so may start early.
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_blocks > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(cluster_blocks), 1, 1};
    }
    const cudaLaunchConfig_t config{
        dim3(unsigned(blocks)), dim3(unsigned(threads)), size_t(shared_bytes), cudaStream_t(stream), attributes, count};
    void* arguments[] = {&parameters};
    succeeded(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
  }
};

}  // namespace
