#include "backends/cpu/target.hpp"

#include <limits>

#include "backends/cpu/emit.hpp"

namespace postlude::backends::cpu {
namespace {

class CpuTarget final : public plan::Target {
 public:
  CpuTarget(const Processor& processor, plan::Switches switches)
      : processor_(processor), switches_(std::move(switches)) {}

  std::string name() const override { return "cpu"; }

  // A task can hold a panel of whole rows, however long they are.
  lowering::TileLimits limits(DType /*operand_dtype*/) const override {
    return {1, std::numeric_limits<int64_t>::max(), kUsualColumns};
  }

  plan::Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    return emit_product(lowering, stage, processor_, switches_);
  }

  plan::Launch plan_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    return emit_loop(lowering, stage, processor_);
  }

 private:
  Processor processor_;
  plan::Switches switches_;
};

}  // namespace

std::unique_ptr<plan::Target> make_target(const Processor& processor, const plan::Switches& switches) {
  return std::make_unique<CpuTarget>(processor, switches);
}

}  // namespace postlude::backends::cpu
