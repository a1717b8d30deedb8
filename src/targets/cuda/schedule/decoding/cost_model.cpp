#include "targets/cuda/schedule/decoding/cost_model.hpp"

#include <cmath>

namespace postlude::codegen::cuda {
namespace {

// In cycles, unless they say otherwise.
constexpr double kStart = 3000;
constexpr double kSplit = 1800;
constexpr double kSplitElement = 0.4;
constexpr double kLatency = 2000;  // of a load from memory, which the ring's stages cover between them
constexpr double kStepInstructions = 40;
constexpr double kLoneWarp = 1.0;       // a scheduler with this many warps issues in half of its cycles
constexpr double kMemoryCycles = 1.95;  // for each nanosecond at memory's peak bandwidth
constexpr double kL2BytesPerCycle = 30;
constexpr double kShortestMma = 16;

double real(int64_t x) { return static_cast<double>(x); }

double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

std::optional<double> estimate_decoding(const Candidate& candidate, int k_splits, const ProductSizes& sizes,
                                        const Gpu& gpu) {
  const Tiling& tiling = candidate.tiling;
  const int64_t row_tiles = ceil_div(sizes.rows, int64_t{tiling.rows()});
  const int64_t tiles = row_tiles * candidate.column_tiles * sizes.batch;
  const int64_t all_steps = step_count(tiling, sizes.k, candidate.operand_dtype);
  const WorkShares<int64_t> shares =
      share_work<int64_t>(tiling, k_splits, tiles, all_steps, 1, resident_workers(tiling, k_splits, gpu));
  const int64_t resident = candidate.resident_blocks;
  const bool is_split = shares.k_splits == k_splits && shares.blocks <= resident * gpu.multiprocessors;
  if (sizes.rows > tiling.most_rows() || (k_splits > 1 ? !is_split : tiling.splits_in_memory)) return std::nullopt;

  // The busiest multiprocessor decides.
  const int64_t usable = tiling.splits_in_memory ? gpu.multiprocessors : resident_workers(tiling, k_splits, gpu);
  const double waves = real(ceil_div(shares.blocks, usable * resident));
  // Blocks start wherever the previous kernel leaves room, so a few may share one multiprocessor while another has
  // none.
  const int64_t blocks = std::max(ceil_div(shares.blocks, usable), shares.blocks > usable ? resident : 1);
  const double steps = real(ceil_div(all_steps, int64_t{k_splits}));
  const double warp_pairs = real(blocks) * steps * tiling.columns() * tiling.depth() / 64;
  const double warps = real(std::min(blocks, resident)) * tiling.warps / 4;
  const double issuing =
      (warp_pairs * candidate.decoding_instructions + real(blocks) * steps * tiling.warps * kStepInstructions) / 4 *
      (1 + kLoneWarp / warps);
  const double slabs = warp_pairs / 16;  // of 64 columns by 16 of K
  const double multiplying =
      slabs * std::max(kShortestMma, tiling.loaded_rows / 2.0) * (tiling.architecture->mma == Mma::Wgmma ? 1 : 2);
  const double activation_bytes = real(std::min<int64_t>(sizes.rows, tiling.loaded_rows)) * tiling.depth() * 2;
  const double filled = real(blocks) * steps * (tiling.packed_bytes + activation_bytes);
  const double sharing =
      warp_pairs * candidate.decoding_shared_cycles + slabs * tiling.loaded_rows / 4 + filled / kLineBytes;
  const double stored_bytes = real(candidate.column_tiles * sizes.batch * all_steps) * tiling.packed_bytes;
  const double loading = std::max({kMemoryCycles * stored_bytes / gpu.memory_gbps, filled / kL2BytesPerCycle,
                                   waves * steps * kLatency / (candidate.stages - 1)});

  const double elements =
      real(std::min<int64_t>(tiling.loaded_rows, round_up(sizes.rows, int64_t{8})) * tiling.columns());
  const double exchange =
      k_splits > 1 ? kSplit + kSplitElement * elements * (k_splits - 1) / std::min(k_splits, tiling.strips()) : 0;
  const double epilogue = 2.5 * candidate.epilogue * real(ceil_div(int64_t{tiling.strips()}, int64_t{tiling.warps}));
  return candidate.penalty *
         (overlapped({issuing, multiplying, sharing, loading}) + waves * (kStart + exchange + epilogue));
}

}  // namespace postlude::codegen::cuda
