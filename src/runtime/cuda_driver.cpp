#include "runtime/cuda_driver.hpp"

#include <array>
#include <mutex>

#include "backends/cuda/tensor_map.hpp"
#include "postlude/error.hpp"
#include "runtime/system.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

// The driver's own numbers and layouts, from cuda.h, which the build does not need.
constexpr int kMultiprocessorCount = 16;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr int kMaxSharedMemoryPerBlockOptIn = 97;
constexpr int kMaxDynamicSharedSizeBytes = 8;
constexpr int kCooperative = 2;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kRelaxedCaptureMode = 2;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

const std::optional<Library>& library() {
  static const std::optional<Library> opened = Library::open({"libcuda.so.1"});
  return opened;
}

template <class... Arguments>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    if (!library()) throw TargetError("there is no NVIDIA driver: libcuda.so.1 does not load");
    function_ = library()->function<int(Arguments...)>(name);
  }

  int unchecked(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == 0) return;
    const char* reason = nullptr;
    library()->function<int(int, const char**)>("cuGetErrorString")(status, &reason);
    throw TargetError(text_of(name_, " failed: ", reason != nullptr ? reason : "unknown error", " (", status, ")"));
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

// While any thread captures a graph, the driver by default refuses other calls that allocate or wait, and spoils the
// capture. Ours are safe: a replay never needs them repeated.
class BesideCaptures {
 public:
  BesideCaptures() { exchange_mode(); }
  ~BesideCaptures() { exchange_mode(); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  void exchange_mode() { exchange_.unchecked(&mode_); }

  DriverFunction<int*> exchange_{"cuThreadExchangeStreamCaptureMode"};
  int mode_ = kRelaxedCaptureMode;
};

}  // namespace

std::optional<int> cuda_driver_major() {
  if (!library()) return std::nullopt;
  int version = 0;
  DriverFunction<int*>("cuDriverGetVersion")(&version);
  return version / 1000;
}

CudaDevice::CudaDevice(int index) {
  if (const std::optional<int> major = cuda_driver_major(); major && *major < 12) {
    throw TargetError(text_of("the NVIDIA driver supports CUDA ", *major, ", and Postlude needs 12 or later"));
  }
  DriverFunction<unsigned>("cuInit")(0);
  int device = 0;
  DriverFunction<int*, int>("cuDeviceGet")(&device, index);
  const auto attribute = [&](int which) {
    int value = 0;
    DriverFunction<int*, int, int>("cuDeviceGetAttribute")(&value, which, device);
    return value;
  };
  gpu_ = {10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor), attribute(kMultiprocessorCount),
          attribute(kMaxSharedMemoryPerBlockOptIn)};
  if (gpu_.architecture < 80)
    throw TargetError(
        text_of("GPU ", index, " is sm_", gpu_.architecture, ", and Postlude needs Ampere (sm_80) or later"));
  std::array<char, 256> name{};
  DriverFunction<char*, int, int>("cuDeviceGetName")(name.data(), length(name), device);
  name_ = name.data();
  DriverFunction<void**, int>("cuDevicePrimaryCtxRetain")(&context_, device);
}

const CudaDevice& CudaDevice::get(int index) {
  static std::mutex mutex;
  static std::map<int, CudaDevice> devices;
  const std::lock_guard lock(mutex);
  if (!devices.contains(index)) devices.emplace(index, CudaDevice(index));
  return devices.at(index);
}

CudaDevice::Scope::Scope(const CudaDevice& device) {
  static const DriverFunction<void**> get_current("cuCtxGetCurrent");
  static const DriverFunction<void*> push("cuCtxPushCurrent_v2");
  void* current = nullptr;
  get_current(&current);
  if (current == device.context_) return;
  push(device.context_);
  pushed_ = true;
}

CudaDevice::Scope::~Scope() {
  void* popped = nullptr;
  if (pushed_) DriverFunction<void**>("cuCtxPopCurrent_v2").unchecked(&popped);
}

void* CudaDevice::load_kernel(const std::string& cubin) const {
  const BesideCaptures relaxed;
  void* module = nullptr;
  void* kernel = nullptr;
  DriverFunction<void**, const void*>("cuModuleLoadData")(&module, cubin.data());
  DriverFunction<void**, void*, const char*>("cuModuleGetFunction")(&kernel, module, "postlude");
  DriverFunction<void*, int, int>("cuFuncSetAttribute")(kernel, kMaxDynamicSharedSizeBytes, gpu_.shared_bytes);
  return kernel;
}

void CudaDevice::launch(void* kernel, const plan::Launch& launch, void* parameters, void* stream) const {
  static const DriverFunction<const LaunchConfig*, void*, void**, void**> launch_kernel("cuLaunchKernelEx");
  // Unless all of its blocks must be resident, a kernel may set itself up before the last one ends.
  const LaunchAttribute attribute{launch.blocks_wait ? kCooperative : kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{{static_cast<unsigned>(launch.blocks), 1, 1},
                            {static_cast<unsigned>(launch.threads), 1, 1},
                            static_cast<unsigned>(launch.local_bytes),
                            stream,
                            &attribute,
                            gpu_.architecture >= 90 ? 1U : 0U};
  launch_kernel(&config, kernel, &parameters, nullptr);
}

void CudaDevice::encode_tensor_map(void* map, const plan::Window& window, ir::Word buffer) {
  static const DriverFunction<void*, int, int, void*, const void*, const void*, const void*, const void*, int, int, int,
                              int>
      encode("cuTensorMapEncodeTiled");
  const backends::cuda::TensorMapArguments given = backends::cuda::tensor_map_arguments(window);
  const std::array<std::uint32_t, 5> steps = {1, 1, 1, 1, 1};
  encode(map, given.type, given.rank, ir::address_in(buffer) + given.byte_offset, given.extents.data(),
         &given.strides[1], given.box.data(), steps.data(), 0, given.swizzle, given.promotion, 0);
}

void CudaDevice::fill_with_ones(ir::Word address, int64_t words, void* stream) {
  static const DriverFunction<ir::Word, unsigned, std::size_t, void*> set("cuMemsetD32Async");
  set(address, ~0U, words, stream);
}

void CudaDevice::copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) DriverFunction<void*, const void*, std::size_t>("cuMemcpy")(to, from, bytes);
}

bool CudaDevice::is_capturing(void* stream) {
  int status = 0;
  // The legacy stream answers with an error while another one is being captured.
  return DriverFunction<void*, int*>("cuStreamIsCapturing").unchecked(stream, &status) != 0 || status != 0;
}

double CudaDevice::time(void* stream, const std::function<void()>& enqueue) {
  const BesideCaptures relaxed;
  const auto destroy = [](void* event) { DriverFunction<void*>("cuEventDestroy_v2").unchecked(event); };
  const auto record = [&] {
    void* event = nullptr;
    DriverFunction<void**, unsigned>("cuEventCreate")(&event, 0);
    std::unique_ptr<void, decltype(destroy)> owned(event, destroy);
    DriverFunction<void*, void*>("cuEventRecord")(event, stream);
    return owned;
  };
  const auto start = record();
  enqueue();
  const auto end = record();
  float milliseconds = 0;
  DriverFunction<void*>("cuEventSynchronize")(end.get());
  DriverFunction<float*, void*, void*>("cuEventElapsedTime")(&milliseconds, start.get(), end.get());
  return milliseconds / 1e3;
}

CudaDevice::Memory CudaDevice::allocate(int64_t bytes, void* stream) {
  static const DriverFunction<void**, std::size_t, void*> allocate_async("cuMemAllocAsync");
  static const DriverFunction<void*, void*> free_async("cuMemFreeAsync");
  if (bytes == 0) return nullptr;
  const BesideCaptures relaxed;
  void* memory = nullptr;
  allocate_async(&memory, bytes, stream);
  return {memory, [stream](void* allocated) {
            const BesideCaptures relaxed;
            free_async.unchecked(allocated, stream);
          }};
}

}  // namespace postlude::runtime
