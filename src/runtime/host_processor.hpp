#pragma once

#include "backends/cpu/target.hpp"

namespace postlude::runtime {

/// What CPU kernels are planned for: the instructions that the host compiler will use, and this machine's cache and
/// threads.
backends::cpu::Processor host_processor();

}  // namespace postlude::runtime
