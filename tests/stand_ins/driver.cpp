// A libcuda.so.1 with no GPU behind it. It holds its caller to the driver's rules on contexts and on calls made while
// another thread captures a graph, and it fails as the environment says:
//   DRIVER_VERSION       as cuDriverGetVersion gives it
//   DRIVER_ARCHITECTURE  such as 80
//   DRIVER_FAILS         a function's name, and DRIVER_STATUS what it returns
// Contexts are numbered: see below. A stream above 2 belongs to the context of its own number.

#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

namespace {

constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kInvalidContext = 201;
constexpr int kUnsupportedDuringCapture = 900;
constexpr int kRelaxed = 2;

constexpr long kPrimaryContext = 10;
constexpr long kGreenContext = 11;  // of 16 multiprocessors
constexpr long kOtherGpusContext = 12;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  long stream;
};

int handle;
thread_local std::vector<long> contexts;
thread_local int capture_mode;

int setting(const char* name) { return std::atoi(std::getenv(name)); }

int status_of(const char* function) {
  return std::strcmp(function, std::getenv("DRIVER_FAILS")) == 0 ? setting("DRIVER_STATUS") : 0;
}

int in_context(const char* function) { return contexts.empty() ? kInvalidContext : status_of(function); }

int beside_capture(const char* function) {
  return capture_mode == kRelaxed ? in_context(function) : kUnsupportedDuringCapture;
}

}  // namespace

extern "C" {

// For tests to read.
long last_launch_context, last_launch_blocks;

int cuGetErrorString(int status, const char** text) {
  *text = status == kOutOfMemory ? "out of memory" : status == kNoDevice ? "no device is detected" : nullptr;
  return 0;
}

int cuDeviceGetAttribute(int* value, int which) {
  const int architecture = setting("DRIVER_ARCHITECTURE");
  *value = which == 75 ? architecture / 10 : which == 76 ? architecture % 10 : which == 16 ? 108 : 163 << 10;
  return 0;
}

int cuDriverGetVersion(int* version) { return *version = setting("DRIVER_VERSION"), 0; }
int cuInit() { return status_of(__func__); }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name) { return std::strcpy(name, "stand-in"), 0; }
int cuDevicePrimaryCtxRetain(long* context) { return *context = kPrimaryContext, status_of(__func__); }
int cuCtxGetCurrent(long* context) { return *context = contexts.empty() ? 0 : contexts.back(), 0; }
int cuCtxGetDevice(int* device) { return *device = contexts.back() == kOtherGpusContext ? 1 : 0, 0; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(long* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxGetDevResource(long context, unsigned* resource) {
  return resource[24] = context == kGreenContext ? 16 : 108, 0;
}
int cuStreamGetCtx(long stream, long* context) { return *context = stream, 0; }
int cuStreamIsCapturing(long, int* status) { return *status = 0, 0; }
int cuTensorMapEncodeTiled() { return in_context(__func__); }
int cuMemsetD32Async() { return in_context(__func__); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuMemAllocAsync(void** memory, std::size_t bytes) { return *memory = std::malloc(bytes), beside_capture(__func__); }
int cuMemFreeAsync(void* memory) { return std::free(memory), beside_capture(__func__); }
int cuMemcpy(void* to, void* from, std::size_t bytes) { return std::memcpy(to, from, bytes), in_context(__func__); }
int cuLibraryLoadData(void** library) { return *library = &handle, beside_capture(__func__); }
int cuLibraryGetKernel(void** kernel) { return *kernel = &handle, status_of(__func__); }
int cuKernelSetAttribute() { return status_of(__func__); }
int cuKernelGetFunction(void** function) { return *function = &handle, beside_capture(__func__); }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 100, 0; }
int cuEventCreate(void** event) { return *event = &handle, in_context(__func__); }
int cuEventRecord() { return in_context(__func__); }
int cuEventSynchronize() { return beside_capture(__func__); }
int cuEventDestroy_v2() { return in_context(__func__); }

int cuLaunchKernelEx(const LaunchConfig* config) {
  if (const int status = in_context(__func__)) return status;
  last_launch_context = config->stream > 2 ? config->stream : contexts.back();
  last_launch_blocks = config->grid[0];
  return 0;
}
}
