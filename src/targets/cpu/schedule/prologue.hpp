#pragma once

#include "lowering/lowering.hpp"

namespace postlude::codegen::cpu {

/// Makes a prologue of the last stages before a product, if they are too small to be worth a kernel or more threads.
void choose_prologue(lowering::Lowering& lowering);

}  // namespace postlude::codegen::cpu
