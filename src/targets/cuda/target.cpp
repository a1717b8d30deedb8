#include "targets/cuda/target.hpp"

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

constexpr int kExchangingColumns = 128;
constexpr int kMostPeers = 66;

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(Settings settings) : settings_(std::move(settings)) {}

  std::string name() const override { return settings_.hopper ? "sm90" : "sm80"; }

  lowering::OperandSupport operand_support() const override { return {}; }

  lowering::TileLimits limits(const lowering::Product& product) const override {
    const DType operand_dtype = product.operand_dtype;
    const int64_t widest = widest_tile(operand_dtype, settings_.hopper);
    const int64_t exchanged = may_use_wgmma(operand_dtype, settings_)
                                  ? kExchangingColumns * std::min(settings_.gpu.multiprocessors, kMostPeers)
                                  : 0;
    return {kColumnUnit, widest, widest, exchanged, kMostOuterAxes};
  }

  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    return emit_product(lowering, stage, settings_);
  }

  Launch plan_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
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

std::unique_ptr<Target> make_target(const Settings& settings) { return std::make_unique<CudaTarget>(settings); }

}  // namespace postlude::codegen::cuda
