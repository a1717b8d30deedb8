// An NVRTC of version MAJOR.MINOR that compiles nothing. Its log and its binary both name that version.

#include <cstddef>
#include <cstdio>

namespace {

constexpr std::size_t kTextBytes = 32;
constexpr int kArchitectures[] = {80, 90, 121};
constexpr int kKnownArchitectures = 100 * MAJOR + MINOR >= 1209 ? 3 : 2;

int describe(char* text) { return std::snprintf(text, kTextBytes, "compiled by %d.%d", MAJOR, MINOR), 0; }

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = kKnownArchitectures, 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetProgramLogSize(void*, std::size_t* size) { return *size = kTextBytes, 0; }
int nvrtcGetProgramLog(void*, char* log) { return describe(log); }
int nvrtcGetCUBINSize(void*, std::size_t* size) { return *size = kTextBytes, 0; }
int nvrtcGetCUBIN(void*, char* binary) { return describe(binary); }

int nvrtcGetSupportedArchs(int* architectures) {
  for (int i = 0; i < kKnownArchitectures; ++i) architectures[i] = kArchitectures[i];
  return 0;
}
}
