#pragma once

#include "targets/cpu/target.hpp"

namespace postlude::runtime {

/// What CPU kernels are planned for: the instructions that the host compiler will use, and this machine's cache and
/// threads.
codegen::cpu::Processor host_processor();

}  // namespace postlude::runtime
