#pragma once

#include <cstdint>
#include <string_view>

namespace postlude::codegen::cuda {

/// The tensor-core instruction that a kernel is built around. It decides the warp schedules and the cost model.
enum class Mma : std::uint8_t { MmaSync, Wgmma };

/// A family of product kernels, and what the schedule needs to know of the hardware that they use.
struct Architecture {
  std::string_view name;             // of the target, in reports
  std::string_view kernel;           // the header with its warp roles
  std::string_view decoding_kernel;  // the same where B is decoded
  Mma mma;
  std::string_view mma_name;  // in reports
  int mma_rows;               // the M of one instruction
  int widest_operand_bytes;   // products of wider elements, tf32 apart, use another kernel
  bool promotes_fp8;          // it multiplies fp8 as it is, and promotes each stage's sums; else fp8 becomes float16
  bool widens_float32;        // it has Hopper's large float64 MMA, and multiplies float32 with that too
  bool has_tma;
  bool has_stmatrix;
  bool is_persistent;  // a block goes from tile to tile, and loads the next one's operands during an epilogue
};

/// Runs on every GPU since Ampere.
inline constexpr Architecture kSm80 = {.name = "sm80",
                                       .kernel = "targets/cuda/kernel/sm80.cuh",
                                       .decoding_kernel = "targets/cuda/kernel/sm80_decoded.cuh",
                                       .mma = Mma::MmaSync,
                                       .mma_name = "mma.sync",
                                       .mma_rows = 16,
                                       .widest_operand_bytes = 8,
                                       .promotes_fp8 = false,
                                       .widens_float32 = false,
                                       .has_tma = false,
                                       .has_stmatrix = false,
                                       .is_persistent = false};

/// Runs only on Hopper.
inline constexpr Architecture kSm90 = {.name = "sm90",
                                       .kernel = "targets/cuda/kernel/sm90.cuh",
                                       .decoding_kernel = "targets/cuda/kernel/sm90.cuh",
                                       .mma = Mma::Wgmma,
                                       .mma_name = "wgmma",
                                       .mma_rows = 64,
                                       .widest_operand_bytes = 2,
                                       .promotes_fp8 = true,
                                       .widens_float32 = false,
                                       .has_tma = true,
                                       .has_stmatrix = true,
                                       .is_persistent = true};

/// For float32 and float64 on Hopper, whose tensor cores do as many float64 operations as its other cores do float32.
inline constexpr Architecture kSm90Wide = [] {
  Architecture wide = kSm80;
  wide.widens_float32 = true;
  return wide;
}();

}  // namespace postlude::codegen::cuda
