#include "targets/cuda/target.hpp"

#include "lowering/decoding/block_scales.hpp"
#include "lowering/top_k.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"
#include "targets/cuda/emit/ranges.hpp"
#include "targets/cuda/emit/top_k.hpp"

namespace postlude::codegen::cuda {
namespace {

// A reduction across blocks may span this many tiles, of this many columns each.
constexpr int kMostCrossBlockTiles = 66;
constexpr int kCrossBlockColumns = 128;

// With more rows, decoding each weight once into workspace costs less than decoding it for each tile of rows.
constexpr int kMostDecodingRows = 1024;
constexpr int kMostTransposedRows = 256;  // where each value of K has scales of its own, which take longer to fetch

constexpr std::size_t kMostParameterBytes = 32764;

std::optional<std::string> objection_to_decoding(const lowering::Product& product, const Settings& settings) {
  if (product.a.decoding) {
    // A float16 product is too exact for the fp8 tensor cores.
    const bool suits = architecture_for(DType::Float8E4M3, settings).promotes_fp8 &&
                       product.operand_dtype == DType::BFloat16 && lowering::is_scaled_by_blocks(product, kLineBytes);
    return suits ? std::nullopt : std::optional<std::string>("it is not fp8 that is scaled by blocks");
  }
  if (ir::bytes_of(product.operand_dtype) != 2) return "a GPU decodes weights only to bfloat16 and float16";
  const lowering::Decoding& decoding = *product.panels[0].matrix.decoding;
  const int most_rows = decoding.scale && decoding.scale->k_run == 1 ? kMostTransposedRows : kMostDecodingRows;
  if (ir::element_count(product.shape) >
      most_rows * decoding.extent(lowering::Coordinate::Matrix) * product.column_count())
    return "with so many rows it is faster to decode it once";
  return std::nullopt;
}

Launch within_limits(Launch launch) {
  if (const std::size_t bytes = launch.parameters.bytes().size(); bytes > kMostParameterBytes) {
    throw UnsupportedError(text_of("one kernel would take so many tensors that their ", bytes,
                                   " bytes of parameters are past the GPU's limit of ", kMostParameterBytes));
  }
  return launch;
}

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(Settings settings) : settings_(std::move(settings)) {}

  std::string name() const override { return std::string(settings_.architecture.name); }

  lowering::OperandSupport operand_support() const override {
    return {.pads = true,
            .converts = false,
            .sums = true,
            .scales_blocks = settings_.architecture.promotes_fp8,
            .objection_to_decoding =
                [this](const lowering::Product& product) { return objection_to_decoding(product, settings_); },
            .objection_to_gathering = [](const auto&...) { return std::nullopt; }};
  }

  lowering::TileLimits limits(const lowering::Product& product) const override {
    const DType operand_dtype = product.operand_dtype;
    const int64_t widest = widest_tile(operand_dtype);
    // Blocks that wait for each other must all be resident, which only a persistent kernel can ensure.
    const int64_t across_blocks =
        architecture_for(operand_dtype, settings_).is_persistent &&
                (product.a.decoding || !product.panels[0].matrix.decoding)
            ? kCrossBlockColumns * std::min(settings_.gpu.multiprocessors, kMostCrossBlockTiles)
            : 0;
    return {kColumnUnit, widest, widest, across_blocks, kMostOuterAxes};
  }

  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    const ProductSchedule chosen = schedule_product(lowering, stage, settings_);
    return within_limits(emit_product(lowering, {&stage, 1}, {&chosen, 1}, settings_));
  }

  bool may_share_launch(const lowering::Ranges& ranges) const override { return may_share_kernel(ranges); }

  Launch plan_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges) const override {
    const std::vector<ProductSchedule> chosen = schedule_ranges(lowering, ranges, settings_);
    return within_limits(emit_product(lowering, ranges, chosen, settings_));
  }

  Launch plan_loop(lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    if (lowering::has_lists(stage.program))
      return within_limits(
          emit_selection(lowering, stage, schedule_selection(lowering, stage, settings_.gpu), settings_));
    if (stage.key_index)
      return within_limits(emit_key_index(lowering, stage, schedule_key_index(lowering, stage, settings_), settings_));
    return within_limits(emit_loop(lowering, stage, schedule_loop(lowering, stage, settings_.gpu), settings_));
  }

  std::optional<Launch> plan_rows(const lowering::Lowering& lowering, const lowering::LoopStage& stage) const override {
    const std::optional<RowSchedule> schedule = schedule_rows(lowering, stage);
    return schedule ? std::optional(within_limits(emit_rows(lowering, *schedule, settings_))) : std::nullopt;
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
