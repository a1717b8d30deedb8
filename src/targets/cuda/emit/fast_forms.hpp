#pragma once

#include "codegen/epilogue_passes.hpp"
#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

/// Narrow operands allow the cheaper math of kernel/fast_math.cuh. Where there is no product, narrow results do.
bool allows_fast_math(const lowering::Lowering& lowering, const Settings& settings);

/// Cheaper expressions of a pass's values, for fast math. NVRTC never reassociates, so constant factors are folded here
/// into the coefficients of exp, sigmoid and 1 + erf. The last needs erf only to an absolute error, which is cheaper
/// too.
struct FastForms {
  std::map<ir::ValueId, std::string> expressions;
  std::set<ir::ValueId> unneeded;  // what only the plain expressions read
};

FastForms find_fast_forms(const ir::Program& program, const EpiloguePass& pass);

}  // namespace postlude::codegen::cuda
