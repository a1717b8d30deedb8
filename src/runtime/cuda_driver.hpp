#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "targets/cuda/target.hpp"

namespace postlude::runtime {

/// The newest CUDA that the driver supports, such as 12030 for 12.3. Empty if there is no driver.
std::optional<int> cuda_driver_version();

/// While any thread captures a graph, the driver by default refuses other calls that allocate or wait, and spoils the
/// capture. This allows them on its thread for as long as it lives. Ours are safe: a replay never needs them repeated.
class BesideCaptures {
 public:
  BesideCaptures();
  ~BesideCaptures();
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  int mode_;
};

/// One GPU. The driver is loaded at run time, so that one build serves machines with and without one.
class CudaDevice {
 public:
  /// Throws a TargetError if there is no such device.
  static const CudaDevice& get(int index);

  const std::string& name() const { return name_; }
  const codegen::cuda::Gpu& gpu() const { return gpu_; }

  /// How many multiprocessors the stream's kernels may use. A green context has only some of the device's.
  int multiprocessors(void* stream) const;

  /// Makes the device current on this thread for as long as it lives. The static functions below need one.
  ///
  /// A context of this device that is already current stays so, because the default stream belongs to the current
  /// context. Otherwise this takes the primary context, which is the one that PyTorch, CuPy and the CUDA runtime use.
  class Scope {
   public:
    explicit Scope(const CudaDevice& device, bool needs_primary = false);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool pushed_ = false;
  };

  struct Grid {
    int64_t blocks;
    int64_t cluster_blocks;
    int threads;
    int64_t shared_bytes;
    bool blocks_wait;  // for each other, so that all must be resident
  };
  struct TensorMapSizes {
    std::array<int64_t, 5> extents;
    std::array<int64_t, 5> strides;
    std::array<std::uint32_t, 5> box;
  };

  /// The kernel belongs to no context, so it can be launched on any of the device's streams.
  void* load_kernel(const std::string& cubin) const;
  void launch(void* kernel, const Grid& grid, void* parameters, void* stream) const;
  static void encode_tensor_map(void* map, const codegen::TensorMapForm& form, const TensorMapSizes& sizes,
                                ir::KernelArgument address);
  /// Between the host and the device, either way, in the order of the default stream.
  static void copy(void* to, const void* from, int64_t bytes);
  /// Lets every GPU's kernels reach whole pages of host memory, for as long as the process lives.
  void pin(void* memory, std::size_t bytes) const;
  static ir::KernelArgument address_of_pinned(void* memory);
  static bool is_capturing(void* stream);
  /// Waits for what `enqueue` puts on the stream, and returns how many seconds it took.
  static double time(void* stream, const std::function<void()>& enqueue);

  /// Allocated and freed in stream order. It is null if there are no bytes.
  using Memory = std::unique_ptr<void, std::function<void(void*)>>;
  static Memory allocate(int64_t bytes, void* stream);

 private:
  explicit CudaDevice(int index);
  /// Null unless this thread's context is one of this device's.
  void* current_context() const;

  std::string name_;
  int device_ = 0;
  void* primary_context_ = nullptr;
  codegen::cuda::Gpu gpu_{};
  bool has_green_contexts_ = false;
};

}  // namespace postlude::runtime
