#include "runtime/cuda_driver.hpp"

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "postlude/error.hpp"
#include "support/fork_safety.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

// The driver's own numbers and layouts, from cuda.h, which the build does not need.
constexpr int kMultiprocessorCount = 16;
constexpr int kMemoryKilohertz = 36;
constexpr int kMemoryBusBits = 37;
constexpr int kSingleToDoubleRatio = 87;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr int kMaxSharedMemoryPerBlockOptIn = 97;
constexpr int kMaxDynamicSharedSizeBytes = 8;
constexpr int kCooperative = 2;
constexpr int kClusterDimension = 4;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kRelaxedCaptureMode = 2;
constexpr int kMultiprocessorResource = 1;
constexpr unsigned kPortableAndMapped = 3;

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

struct MultiprocessorResource {
  int type;
  std::array<std::byte, 92> internal;
  unsigned count;
  std::array<std::byte, 412> rest;  // more than the driver writes
};

// Graphs take a kernel that overlaps with the one before it, and a kernel can be loaded during a capture, from 12.3.
constexpr int kOldestDriver = 12030;
constexpr int kFirstDriverWithGreenContexts = 12040;

const std::optional<Library>& library() {
  const std::lock_guard lock(setup_mutex());
  static const std::optional<Library> opened = Library::open({"libcuda.so.1"});
  return opened;
}

// It is looked up when it is first called. A static one is then initialised at compile time, and needs no lock.
template <class... Arguments>
class DriverFunction {
 public:
  constexpr explicit DriverFunction(const char* name) : name_(name) {}

  int unchecked(Arguments... arguments) {
    if (function_ == nullptr) {
      if (!library()) throw TargetError("there is no NVIDIA driver: libcuda.so.1 does not load");
      function_ = library()->function<int(Arguments...)>(name_);
    }
    return function_.load()(arguments...);
  }

  void operator()(Arguments... arguments) {
    const int status = unchecked(arguments...);
    if (status == 0) return;
    const char* reason = nullptr;
    library()->function<int(int, const char**)>("cuGetErrorString")(status, &reason);
    throw TargetError(text_of(name_, " failed: ", reason != nullptr ? reason : "unknown error", " (", status, ")"));
  }

 private:
  const char* name_;
  std::atomic<int (*)(Arguments...)> function_ = nullptr;
};

void exchange_capture_mode(int& mode) {
  static DriverFunction<int*> exchange("cuThreadExchangeStreamCaptureMode");
  exchange.unchecked(&mode);
}

// The null, legacy and per-thread streams, whose handles are 0, 1 and 2.
bool is_default(void* stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

}  // namespace

BesideCaptures::BesideCaptures() : mode_(kRelaxedCaptureMode) { exchange_capture_mode(mode_); }

BesideCaptures::~BesideCaptures() { exchange_capture_mode(mode_); }

std::optional<int> cuda_driver_version() {
  if (!library()) return std::nullopt;
  int version = 0;
  DriverFunction<int*>("cuDriverGetVersion")(&version);
  return version;
}

CudaDevice::CudaDevice(int index) {
  const std::optional<int> version = cuda_driver_version();
  if (version && *version < kOldestDriver) {
    throw TargetError(text_of("the NVIDIA driver supports CUDA ", *version / 1000, ".", *version % 1000 / 10,
                              ", and Postlude needs 12.3 or later (driver 545)"));
  }
  has_green_contexts_ = version >= kFirstDriverWithGreenContexts;
  DriverFunction<unsigned>("cuInit")(0);
  DriverFunction<int*, int>("cuDeviceGet")(&device_, index);
  const auto attribute = [&](int which) {
    int value = 0;
    DriverFunction<int*, int, int>("cuDeviceGetAttribute")(&value, which, device_);
    return value;
  };
  // Memory moves data on both edges of its clock.
  const int64_t kilobytes_a_second = int64_t{2} * attribute(kMemoryKilohertz) * attribute(kMemoryBusBits) / 8;
  gpu_ = {10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor), attribute(kMultiprocessorCount),
          attribute(kMaxSharedMemoryPerBlockOptIn), static_cast<int>(kilobytes_a_second / 1000000),
          attribute(kSingleToDoubleRatio) <= 2};
  if (gpu_.architecture < 80)
    throw TargetError(
        text_of("GPU ", index, " is sm_", gpu_.architecture, ", and Postlude needs Ampere (sm_80) or later"));
  std::array<char, 256> name{};
  DriverFunction<char*, int, int>("cuDeviceGetName")(name.data(), length(name), device_);
  name_ = name.data();
  DriverFunction<void**, int>("cuDevicePrimaryCtxRetain")(&primary_context_, device_);
}

const CudaDevice& CudaDevice::get(int index) {
  thread_local const std::pair<const int, CudaDevice>* last = nullptr;  // so that a warm call takes no lock
  if (last != nullptr && last->first == index) return last->second;
  std::unique_lock lock(setup_mutex());
  static std::map<int, CudaDevice> devices;
  if (!devices.contains(index)) {
    lock.unlock();  // starting the driver can take seconds
    CudaDevice device(index);
    lock.lock();
    devices.emplace(index, std::move(device));
  }
  last = &*devices.find(index);
  return last->second;
}

void* CudaDevice::current_context() const {
  static DriverFunction<void**> get_current("cuCtxGetCurrent");
  static DriverFunction<int*> get_device("cuCtxGetDevice");
  void* current = nullptr;
  get_current(&current);
  if (current == primary_context_ || current == nullptr) return current;
  int device = 0;
  return get_device.unchecked(&device) == 0 && device == device_ ? current : nullptr;
}

int CudaDevice::multiprocessors(void* stream) const {
  static DriverFunction<void*, void**> get_context("cuStreamGetCtx");
  static DriverFunction<void*, MultiprocessorResource*, int> get_resource("cuCtxGetDevResource");
  if (!has_green_contexts_) return gpu_.multiprocessors;
  void* context = nullptr;
  if (is_default(stream)) {
    context = current_context();
  } else {
    get_context(stream, &context);
  }
  if (context == primary_context_ || context == nullptr) return gpu_.multiprocessors;
  MultiprocessorResource resource{};
  get_resource(context, &resource, kMultiprocessorResource);
  return static_cast<int>(resource.count);
}

CudaDevice::Scope::Scope(const CudaDevice& device, bool needs_primary) {
  static DriverFunction<void*> push("cuCtxPushCurrent_v2");
  if (!needs_primary && device.current_context() != nullptr) return;
  push(device.primary_context_);
  pushed_ = true;
}

CudaDevice::Scope::~Scope() {
  static DriverFunction<void**> pop("cuCtxPopCurrent_v2");
  void* popped = nullptr;
  if (pushed_) pop.unchecked(&popped);
}

void* CudaDevice::load_kernel(const std::string& cubin) const {
  const Scope scope(*this);
  const BesideCaptures relaxed;
  void* loaded = nullptr;
  void* kernel = nullptr;
  void* function = nullptr;
  DriverFunction<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>("cuLibraryLoadData")(
      &loaded, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  DriverFunction<void**, void*, const char*>("cuLibraryGetKernel")(&kernel, loaded, "postlude");
  DriverFunction<int, int, void*, int>("cuKernelSetAttribute")(kMaxDynamicSharedSizeBytes, gpu_.shared_bytes, kernel,
                                                               device_);
  // The driver would otherwise load it in its first launch, after a binary that it rejects had been cached.
  DriverFunction<void**, void*>("cuKernelGetFunction")(&function, kernel);
  return kernel;
}

void CudaDevice::launch(void* kernel, const Grid& grid, void* parameters, void* stream) const {
  static DriverFunction<const LaunchConfig*, void*, void**, void**> launch_kernel("cuLaunchKernelEx");
  std::array<LaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (grid.blocks_wait) attributes[count++] = {kCooperative, {1}};
  // A kernel may set itself up before the last one ends.
  if (gpu_.architecture >= 90) attributes[count++] = {kProgrammaticStreamSerialization, {1}};
  if (grid.cluster_blocks > 1) attributes[count++] = {kClusterDimension, {static_cast<int>(grid.cluster_blocks), 1, 1}};
  const LaunchConfig config{{static_cast<unsigned>(grid.blocks), 1, 1},
                            {static_cast<unsigned>(grid.threads), 1, 1},
                            static_cast<unsigned>(grid.shared_bytes),
                            stream,
                            attributes.data(),
                            count};
  launch_kernel(&config, kernel, &parameters, nullptr);
}

void CudaDevice::encode_tensor_map(void* map, const codegen::TensorMapForm& form, const TensorMapSizes& sizes,
                                   ir::KernelArgument address) {
  static DriverFunction<void*, int, int, void*, const void*, const void*, const void*, const void*, int, int, int, int>
      encode("cuTensorMapEncodeTiled");
  const std::array<std::uint32_t, 5> steps = {1, 1, 1, 1, 1};
  encode(map, form.type, form.rank, ir::address_in(address), sizes.extents.data(), &sizes.strides[1], sizes.box.data(),
         steps.data(), 0, form.swizzle, form.promotion, 0);
}

void CudaDevice::copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) DriverFunction<void*, const void*, std::size_t>("cuMemcpy")(to, from, bytes);
}

void CudaDevice::pin(void* memory, std::size_t bytes) const {
  // The pages are unpinned with the context that pinned them, and a user may destroy any but the primary one.
  const Scope scope(*this, true);
  const BesideCaptures relaxed;
  DriverFunction<void*, std::size_t, unsigned>("cuMemHostRegister_v2")(memory, bytes, kPortableAndMapped);
}

ir::KernelArgument CudaDevice::address_of_pinned(void* memory) {
  ir::KernelArgument address = 0;
  DriverFunction<ir::KernelArgument*, void*, unsigned>("cuMemHostGetDevicePointer_v2")(&address, memory, 0);
  return address;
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
  static DriverFunction<void**, std::size_t, void*> allocate_async("cuMemAllocAsync");
  static DriverFunction<void*, void*> free_async("cuMemFreeAsync");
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
