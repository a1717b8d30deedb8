#include "targets/cpu/target.hpp"

#include <limits>

#include "lowering/top_k.hpp"
#include "targets/cpu/emit/ranges.hpp"
#include "targets/cpu/emit/top_k.hpp"
#include "targets/cpu/schedule/cost_model.hpp"
#include "targets/cpu/schedule/prologue.hpp"

namespace postlude::codegen::cpu {
namespace {

class CpuTarget final : public Target {
 public:
  CpuTarget(const Processor& processor, bool strict, Switches switches)
      : processor_(processor), strict_(strict), switches_(std::move(switches)) {}

  std::string name() const override { return "cpu"; }

  lowering::OperandSupport operand_support() const override {
    return {.pads = true,
            .converts = true,
            .sums = true,
            .objection_to_decoding = objection_to_decoding,
            .objection_to_gathering = objection_to_gathering};
  }

  lowering::TileLimits limits(const lowering::Product& product) const override {
    // A task can hold a panel of whole rows, however long they are.
    const bool splits_rows = !strict_ && is_too_short_for_whole_rows(product, processor_.threads);
    const Size widest_span =
        splits_rows ? max(product.column_count() / 2, lowering::kMaxParts) : std::numeric_limits<int64_t>::max();
    return {1, widest_span, min(widest_span, kUsualColumns)};
  }

  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    choose_prologue(lowering);
    return emit_product(lowering, stage, processor_, switches_);
  }

  bool may_share_launch(const lowering::Ranges& /*ranges*/) const override { return true; }

  Launch plan_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges) const override {
    choose_prologue(lowering);
    return emit_ranges(lowering, ranges, processor_, switches_);
  }

  Launch plan_loop(lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    if (lowering::has_lists(stage.program)) return emit_selection(lowering, stage, processor_);
    return emit_loop(lowering, stage, processor_);
  }

 private:
  Processor processor_;
  bool strict_;
  Switches switches_;
};

}  // namespace

std::unique_ptr<Target> make_target(const Processor& processor, bool strict, const Switches& switches) {
  return std::make_unique<CpuTarget>(processor, strict, switches);
}

}  // namespace postlude::codegen::cpu
