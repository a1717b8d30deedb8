#include "targets/cuda/schedule/decoding/cost_model.hpp"

#include <cmath>

namespace postlude::codegen::cuda {
namespace {

// These are fitted to an H200's times for some 500 schedules. They are in cycles, unless they say otherwise.
constexpr double kStart = 1050;       // for each wave
constexpr double kLargeStart = 600;   // a block that fills its multiprocessor cannot start beside the previous kernel's
constexpr double kSumElement = 0.05;  // to transpose it, beside the epilogue's own instructions
constexpr double kSplit = 2950;
constexpr double kHiddenSplit = 750;  // of that, which passes while another kernel ends
constexpr double kSpread = 2800;
constexpr double kSpreadPeer = 200;
constexpr double kSplitElement = 0.32;  // that crosses to another block

// Blocks start where the previous kernel leaves room, and so unevenly.
constexpr double kCrowding = 0.2;        // the busiest multiprocessor fills this share of its spare places
constexpr double kLargeClusters = 1.13;  // and has this many times its share of clusters of more than two

constexpr int kEntryInstructions = 8;      // to find a factor's address and to store it
constexpr double kStepInstructions = 125;  // that each warp issues for a stage, beside its decoding
constexpr double kIssue = 0.96;            // for each instruction
constexpr double kLoneWarp = 0.5;          // and this more, over the warps that share a scheduler and hide its reads
constexpr double kWgmma = 5.9;             // for each, beside the tensor cores' own time
constexpr double kUnhidden = 0.51;         // the share of the shorter of decoding and wgmma that adds to the longer

constexpr double kMemory = 2.04;   // for each nanosecond at memory's peak bandwidth
constexpr double kShortLine = 32;  // a box whose lines are far apart takes as long as if each had this many more bytes
constexpr double kFirstStage = 0.34;  // it arrives after this share of all the bytes that are asked for at the start
constexpr double kTwoStages = 1.07;   // memory idles while the one stage that is not being read waits to be refilled
constexpr double kL2 = 0.017;         // for each byte that reaches a multiprocessor
constexpr double kLatency = 1450;     // of a load, which the ring's stages cover between them

// A smooth maximum, under which activities overlap less than they do in the model of dense products.
double loosely_overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

// Handing partial sums to the blocks that finish them.
double exchange_cycles(const Candidate& candidate, int k_splits, int64_t rows, int64_t neighbours) {
  if (k_splits == 1) return 0;
  const Tiling& tiling = candidate.tiling;
  const double in_cluster = kSplit - (candidate.follows_kernel ? kHiddenSplit : 0);
  const double share = real(std::min<int64_t>(tiling.loaded_rows, round_up(rows, int64_t{8})) * tiling.columns()) /
                       std::min(k_splits, tiling.strips());
  return tiling.splits_in_memory ? kSpread + (kSpreadPeer + kSplitElement * share * real(neighbours)) * k_splits
                                 : in_cluster + kSplitElement * share * (k_splits - 1);
}

// For each pair: to make its numbers and to apply its factors. Reading its bytes takes half an instruction.
DecodingCost cost_of_pair(const Decoder& decoder, const DecodedPart& part, const Tiling& tiling) {
  const lowering::Decoding& decoding = *decoder.boxes[part.boxes].decoding;
  DecodingCost cost{decoding.is_float8() ? 2.5 : 3.5, decoding.bits == 8 ? 1 : 0.5};
  if (decoder.k_order != KOrder::Mma) cost.shared_cycles /= 2;
  if (decoder.k_order == KOrder::Interleaved) cost.instructions -= 0.75;
  bool has_floats = false;
  if (part.look_up) {
    has_floats = decoder.look_ups[*part.look_up].has_floats;
    cost.instructions += decoder.look_ups[*part.look_up].by_byte ? -1 : 1;
    cost.shared_cycles += has_floats ? 2 : 1;
  }
  if (part.in_floats) cost.instructions += (has_floats ? 1 : 3) + (part.offset ? 2 : 0);
  if (part.scales_sums) {
    cost.instructions += 2.0 * tiling.loaded_rows / part.scale->k_run;
  } else if (part.scale) {
    cost.instructions += part.scale->form == FactorTable::Form::Narrow ? 1 : 2;
  }
  for (const FactorTable* table : part.factor_tables()) {
    if (!table->varies_along_k()) continue;
    const double entries = 64.0 * table->entries_per_lane() / (tiling.warp_columns() * tiling.depth());
    cost.instructions +=
        entries * ((table->has_vectors ? 1 : kEntryInstructions) + length(decoding.factors.cone(table->factor.value)));
    // Each lane then reads from a different line of the cache.
    if (table->k_run == 1 && !table->k_first && table->staged_loads.empty()) cost.shared_cycles += 64 * entries;
  }
  return cost;
}

}  // namespace

DecodingCost cost_of(const Decoder& decoder, const Tiling& tiling) {
  // For mma.sync each warp reads all of A's rows, and issues an MMA for each eight of them.
  const double eights = tiling.multiplies_sync() ? tiling.loaded_rows / 8.0 : 0;
  const double reads_of_a = 2 * eights * tiling.warps / tiling.columns();
  const PackedBoxes& boxes = decoder.boxes[0];
  DecodingCost cost{eights / 2 + reads_of_a * (decoder.k_order == KOrder::Interleaved ? 5 : 1), 4 * reads_of_a,
                    boxes.k_major ? 0 : boxes.line_bytes * boxes.boxes_across};
  for (const DecodedPart& part : decoder.parts) {
    const DecodingCost own = cost_of_pair(decoder, part, tiling);
    cost.instructions += own.instructions / tiling.parts;
    cost.shared_cycles += own.shared_cycles / tiling.parts;
  }
  return cost;
}

std::optional<double> estimate_decoding(const Candidate& candidate, int k_splits, const ProductSizes& sizes,
                                        const Gpu& gpu) {
  const Tiling& tiling = candidate.tiling;
  const DecodingCost& cost = candidate.decoding;
  const int64_t tiles = sizes.row_tiles(tiling.rows()) * candidate.column_tiles * sizes.batch;
  const int64_t all_steps = step_count(tiling, sizes.k, candidate.operand_dtype);
  const WorkShares<int64_t> shares =
      share_work<int64_t>(tiling, k_splits, tiles, all_steps, 1, resident_workers(tiling, k_splits, gpu));
  const int64_t resident = candidate.resident_blocks;
  const bool is_split = shares.k_splits == k_splits && shares.blocks <= resident * gpu.multiprocessors;
  if (sizes.rows > tiling.most_rows() || (k_splits > 1 ? !is_split : tiling.splits_in_memory)) return std::nullopt;

  // The busiest multiprocessor decides.
  const int64_t usable = tiling.splits_in_memory ? gpu.multiprocessors : resident_workers(tiling, k_splits, gpu);
  if (usable == 0) return std::nullopt;
  const double waves = real(ceil_div(shares.blocks, usable * resident));
  const int64_t blocks = ceil_div(shares.blocks, usable);
  const int64_t neighbours = std::min(blocks, resident);
  const int64_t block_steps = ceil_div(all_steps, int64_t{k_splits});
  // After another kernel, even fewer blocks than multiprocessors double up, on those that it leaves first.
  const int64_t most_spare = shares.blocks > usable ? resident : candidate.follows_kernel ? 1 : 0;
  const int64_t spare = std::clamp<int64_t>(resident - blocks, 0, most_spare);
  const bool has_large_clusters = k_splits > 2 && !tiling.splits_in_memory && resident > 1;
  const double steps =
      (real(blocks) * (has_large_clusters ? kLargeClusters : 1) + kCrowding * real(spare)) * real(block_steps);

  const double pairs = steps * tiling.columns() * tiling.depth() / 64;  // counting each warp's 32 as one
  const double issuing = (pairs * cost.instructions + steps * tiling.warps * kStepInstructions) / 4 *
                         (kIssue + kLoneWarp * (1 + cost.shared_cycles / 2) * 4 / real(neighbours * tiling.warps));
  const double wgmmas = tiling.multiplies_sync() ? 0 : pairs / 16;
  const double multiplying = tiling.multiplies_sync() ? pairs * tiling.loaded_rows / 20 * (tiling.loaded_rows > 16)
                                                      : wgmmas * (tiling.loaded_rows / 2.0 + kWgmma);
  const double computing = std::max(issuing, multiplying) + kUnhidden * std::min(issuing, multiplying);

  const double filled =
      steps * (tiling.packed_bytes + real(std::min<int64_t>(sizes.rows, tiling.loaded_rows)) * tiling.depth() * 2);
  const double sharing = pairs * cost.shared_cycles + wgmmas * tiling.loaded_rows / 4 + filled / kLineBytes;
  const double each_step = tiling.packed_bytes * kMemory / gpu.memory_gbps *
                           (1 + (cost.short_line_bytes > 0 ? kShortLine / cost.short_line_bytes : 0));
  const double mainloop =
      loosely_overlapped({computing, sharing,
                          real(candidate.column_tiles * sizes.batch * sizes.matrices() * all_steps) * each_step *
                              (candidate.stages > 2 ? 1 : kTwoStages),
                          kL2 * filled, waves * real(block_steps) * kLatency / (candidate.stages - 1)});
  const double first_stage =
      kFirstStage * each_step *
      real(std::min(shares.blocks, resident * gpu.multiprocessors) * std::min<int64_t>(candidate.stages, block_steps));
  const double each_wave = kStart + kSumElement * tiling.loaded_rows * tiling.columns() +
                           candidate.epilogue * real(ceil_div(int64_t{tiling.strips()}, int64_t{tiling.warps})) / 2;
  return candidate.penalty * (first_stage + mainloop + waves * each_wave + (resident > 1 ? 0 : kLargeStart) +
                              exchange_cycles(candidate, k_splits, sizes.rows, neighbours));
}

}  // namespace postlude::codegen::cuda
