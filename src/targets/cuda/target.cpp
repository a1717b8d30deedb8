#include "targets/cuda/target.hpp"

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

// A reduction across blocks may span this many tiles, of this many columns each.
constexpr int kMostCrossBlockTiles = 66;
constexpr int kCrossBlockColumns = 128;

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(Settings settings) : settings_(std::move(settings)) {}

  std::string name() const override { return std::string(settings_.architecture.name); }

  lowering::OperandSupport operand_support() const override { return {.pads = true, .converts = false}; }

  lowering::TileLimits limits(const lowering::Product& product) const override {
    const DType operand_dtype = product.operand_dtype;
    const int64_t widest = widest_tile(operand_dtype, settings_.architecture);
    // Blocks that wait for each other must all be resident, which only a persistent kernel can ensure.
    const int64_t across_blocks =
        architecture_for(operand_dtype, settings_).is_persistent
            ? kCrossBlockColumns * std::min(settings_.gpu.multiprocessors, kMostCrossBlockTiles)
            : 0;
    return {kColumnUnit, widest, widest, across_blocks, kMostOuterAxes};
  }

  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    const ProductSchedule chosen = schedule_product(lowering, stage, settings_);
    return emit_product(lowering, stage, chosen, settings_);
  }

  Launch plan_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    return emit_loop(lowering, stage, schedule_loop(lowering, stage, settings_.gpu), settings_);
  }

 private:
  Settings settings_;
};

}  // namespace

Gpu Gpu::typical(int architecture) {
  if (architecture == 80 || architecture == 87) return {architecture, 108, 163 << 10, 2039, true};
  if (architecture >= 90 && architecture < 120) return {architecture, 132, 227 << 10, 3352, true};
  return {architecture, 84, 99 << 10, 768, false};
}

std::unique_ptr<Target> make_target(const Settings& settings) { return std::make_unique<CudaTarget>(settings); }

}  // namespace postlude::codegen::cuda
