#pragma once

// Stands in for prologue.cuh, in a kernel that has none.

namespace kernel {

FN void prefetch_for_prologue(const Parameters&, int /*thread*/) {}
FN void run_prologue(const Parameters&, int /*thread*/) {}

}  // namespace kernel
