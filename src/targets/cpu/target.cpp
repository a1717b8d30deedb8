#include "targets/cpu/target.hpp"

#include <limits>

#include "targets/cpu/emit/emit.hpp"
#include "targets/cpu/schedule/cost_model.hpp"

namespace postlude::codegen::cpu {
namespace {

class CpuTarget final : public Target {
 public:
  CpuTarget(const Processor& processor, int64_t widest_span, Switches switches)
      : processor_(processor), widest_span_(widest_span), switches_(std::move(switches)) {}

  std::string name() const override { return "cpu"; }

  lowering::TileLimits limits(DType /*operand_dtype*/) const override {
    return {.column_unit = 1,
            .widest_span = widest_span_,
            .cheapest_span = std::min(widest_span_, kUsualColumns),
            .pads_operands = true,
            .converts_operands = true};
  }

  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    return emit_product(lowering, stage, processor_, switches_);
  }

  Launch plan_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    return emit_loop(lowering, stage, processor_);
  }

 private:
  Processor processor_;
  int64_t widest_span_;
  Switches switches_;
};

}  // namespace

std::unique_ptr<Target> make_target(const Processor& processor, const ir::Product& product, bool strict,
                                    const Switches& switches) {
  // A task can hold a panel of whole rows, however long they are.
  const bool splits_rows = !strict && is_too_short_for_whole_rows(product, processor.threads);
  const int64_t widest_span = splits_rows ? std::max<int64_t>(product.shape.back() / 2, lowering::kMaxParts)
                                          : std::numeric_limits<int64_t>::max();
  return std::make_unique<CpuTarget>(processor, widest_span, switches);
}

}  // namespace postlude::codegen::cpu
