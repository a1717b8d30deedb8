#include "backends/cuda/target.hpp"

#include "backends/cuda/emit.hpp"

namespace postlude::backends::cuda {
namespace {

class CudaTarget final : public plan::Target {
 public:
  explicit CudaTarget(Settings settings) : settings_(std::move(settings)) {}

  std::string name() const override { return settings_.hopper ? "sm90" : "sm80"; }

  lowering::TileLimits limits(DType operand_dtype) const override {
    const int64_t widest = widest_tile(operand_dtype, settings_.hopper);
    return {kColumnUnit, widest, widest};
  }

  plan::Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    return emit_product(lowering, stage, settings_);
  }

  plan::Launch plan_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    return emit_loop(lowering, stage, settings_);
  }

 private:
  Settings settings_;
};

}  // namespace

Gpu Gpu::typical(int architecture) {
  if (architecture == 80 || architecture == 87) return {architecture, 108, 163 << 10};
  if (architecture >= 90 && architecture < 120) return {architecture, 132, 227 << 10};
  return {architecture, 84, 99 << 10};
}

std::unique_ptr<plan::Target> make_target(const Settings& settings) { return std::make_unique<CudaTarget>(settings); }

}  // namespace postlude::backends::cuda
