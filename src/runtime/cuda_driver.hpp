#pragma once

#include "backends/cuda/target.hpp"

namespace postlude::runtime {

/// Empty if there is no driver.
std::optional<int> cuda_driver_major();

/// One GPU, through its primary context, which is the one that PyTorch, CuPy and the CUDA runtime use.
/// The driver is loaded at run time, so that one build serves machines with and without one.
class CudaDevice {
 public:
  /// Throws a TargetError if there is no such device.
  static const CudaDevice& get(int index);

  const std::string& name() const { return name_; }
  const backends::cuda::Gpu& gpu() const { return gpu_; }

  /// Makes the device current on this thread for as long as it lives. The functions below need one.
  class Scope {
   public:
    explicit Scope(const CudaDevice& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool pushed_ = false;
  };

  void* load_kernel(const std::string& cubin) const;
  void launch(void* kernel, const plan::Launch& launch, void* parameters, void* stream) const;
  static void encode_tensor_map(void* map, const plan::Window& window, ir::Word buffer);
  static void fill_with_ones(ir::Word address, int64_t words, void* stream);
  /// Between the host and the device, either way, in the order of the default stream.
  static void copy(void* to, const void* from, int64_t bytes);
  static bool is_capturing(void* stream);
  /// Waits for what `enqueue` puts on the stream, and returns how many seconds it took.
  static double time(void* stream, const std::function<void()>& enqueue);

  /// Allocated and freed in stream order. It is null if there are no bytes.
  using Memory = std::unique_ptr<void, std::function<void(void*)>>;
  static Memory allocate(int64_t bytes, void* stream);

 private:
  explicit CudaDevice(int index);

  std::string name_;
  void* context_ = nullptr;
  backends::cuda::Gpu gpu_{};
};

}  // namespace postlude::runtime
