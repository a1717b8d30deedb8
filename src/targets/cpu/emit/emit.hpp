#pragma once

#include "codegen/printer.hpp"
#include "targets/cpu/kernel/scratch.hpp"
#include "targets/cpu/schedule/blocking.hpp"
#include "targets/cpu/schedule/interleaving.hpp"

namespace postlude::codegen::cpu {

/// Hands out a thread's scratch memory.
class ScratchLayout {
 public:
  /// Returns the offset of `bytes` more.
  Size take(const Size& bytes) {
    Size offset = used_;
    used_ += round_up(bytes, kCacheLine);
    return offset;
  }
  const Size& used() const { return used_; }

 private:
  static constexpr int64_t kCacheLine = 64;
  Size used_ = kScratchHeaderBytes;
};

/// The settings that every CPU source begins with.
Code begin_source(DType real, int lanes);

/// The same for a product's kernel, and for its mainloop.
Code begin_product_source(const lowering::ProductStage& stage, const Method& method);

/// The source that exports `mainloop`.
std::string mainloop_source(const lowering::ProductStage& stage, const MethodChoice& choice);

/// Puts the math, the parameters and `body` together.
std::string finish_source(Code source, Printer& printer, const Code& body);

/// The expression for an iota, a check or a load, for the `count` lanes that run along `lane_axis`, or for one point
/// if there is none.
std::string access_lanes(Printer& printer, ir::ValueId id, std::optional<ir::Axis> lane_axis);
void store_lanes(Code& code, Printer& printer, const ir::Store& store, std::optional<ir::Axis> lane_axis);

/// Opens a loop over each of `axes`, and declares `count`. The last loop takes a vector of that many lanes at a time,
/// and its axis is returned.
std::optional<ir::Axis> open_lane_loops(Code& code, Printer& printer, const std::vector<ir::Axis>& axes);

/// The fields of a `Task` that hold its operands' strides, with their values.
std::vector<std::pair<std::string, Size>> stride_fields(const lowering::Operand& a, const lowering::Operand& b);

/// Whether a stage's epilogue must see all of a tile's rows at once, rather than a strip at a time.
bool needs_whole_panel(const ir::Program& program);

/// Prints the function `epilogue`, which runs a product stage's program on a strip of sums.
void emit_epilogue(Code& code, Printer& printer, const Blocking& blocking, const Interleaving& interleaving,
                   ScratchLayout& scratch);

/// What the ranges of columns in one launch have between them.
struct SharedLaunch {
  Code source;                           // the settings and headers
  std::optional<ir::BufferId> arrivals;  // of slices of K
};

/// With `shared`, the launch's source has only the stage's own functions.
Launch emit_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const Processor& processor,
                    const Switches& switches, SharedLaunch* shared = nullptr);

/// Prints the function `prologue`, if the segment has one, and gives the line with which the launch's `run` must begin.
std::string emit_prologue(Code& code, const lowering::Lowering& lowering, Launch& launch);

Launch emit_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const Processor& processor);

}  // namespace postlude::codegen::cpu
