#include "runtime/host_processor.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "compile/host_compiler.hpp"
#include "runtime/thread_pool.hpp"
#include "support/fork_safety.hpp"
#include "support/system.hpp"
#include "support/warnings.hpp"

namespace postlude::runtime {
namespace {

int64_t read_l2_bytes() {
  int64_t bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);
  // The C library does not know on Arm.
  if (bytes <= 0)
    bytes = std::atoll(read_file("/sys/devices/system/cpu/cpu0/cache/index2/size").value_or("").c_str()) << 10;
  return std::clamp<int64_t>(bytes > 0 ? bytes : 512 << 10, 256 << 10, 2 << 20);
}

int64_t l2_bytes() {
  const std::lock_guard lock(setup_mutex());
  static const int64_t bytes = read_l2_bytes();
  return bytes;
}

// Where this machine has no AMX, the kernel is for another, and there is nobody to ask.
bool enable_amx() {
#if defined(__x86_64__)
  const std::lock_guard lock(setup_mutex());
  static const bool refused = [] {
    constexpr long kRequestPermission = 0x1023;
    constexpr long kTileData = 18;
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    constexpr unsigned kAmxTile = 1U << 24;
    return (features & kAmxTile) != 0 && ::syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0;
  }();
  if (refused) warn_once("the system does not let this process use AMX, so bfloat16 and int8 products are slower");
  return !refused;
#else
  return true;
#endif
}

}  // namespace

codegen::cpu::Processor host_processor() {
  codegen::cpu::Processor processor{16, 16, l2_bytes(), thread_count()};
  const std::optional<compile::HostCompiler> compiler = compile::HostCompiler::find();
  if (!compiler) return processor;
  const bool avx512 = compiler->defines("__AVX512BW__") && compiler->defines("__AVX512VL__");
  processor.vector_bytes = avx512 ? 64 : compiler->defines("__AVX2__") ? 32 : 16;
  processor.vector_registers = avx512 || !compiler->defines("__x86_64__") ? 32 : 16;
  processor.vnni = compiler->defines(avx512 ? "__AVX512VNNI__" : "__AVXVNNI__");
  // clang spells these without the middle underscore before version 15.
  const bool amx = (compiler->defines("__AMX_BF16__") && compiler->defines("__AMX_INT8__")) ||
                   (compiler->defines("__AMXBF16__") && compiler->defines("__AMXINT8__"));
  if (avx512 && amx) processor.enable_amx = enable_amx;
  return processor;
}

}  // namespace postlude::runtime
