#pragma once

#include "codegen/plan.hpp"
#include "export/native/kernels.hpp"

namespace postlude::exporting::native {

/// The statements that launch a plan's kernels, in terms of `m` and of the `call` in kernel/plans.hpp. It adds those
/// kernels to `kernels`.
std::string list_launches(const codegen::Plan& plan, Kernels& kernels);

}  // namespace postlude::exporting::native
