#pragma once

#include "runtime/cuda_driver.hpp"

namespace postlude::runtime {

/// The address at which a kernel on `device` leaves the cause of a failed check, before it traps.
///
/// A kernel with wgmma cannot call the driver's handler for assertions, and a trap alone is reported only as a launch
/// failure. So from the first call of this on, the library watches that address and prints the cause to standard error.
ir::KernelArgument trap_record(const CudaDevice& device);

}  // namespace postlude::runtime
