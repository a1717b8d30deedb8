#include "targets/cuda/schedule/cost_model.hpp"

#include <cmath>

#include "targets/cuda/schedule/decoding/cost_model.hpp"

namespace postlude::codegen::cuda {
namespace {

// A smooth maximum. Overlapped activities of similar length interfere, so together they take longer than the longest.
template <class... Times>
double overlapped(Times... times) {
  const auto eighth_power = [](double x) { return x *= x, x *= x, x * x; };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

// One candidate at one size. What does not depend on the split of K is worked out once.
class Estimate {
 public:
  Estimate(const Candidate& candidate, const ProductSizes& sizes, const Gpu& gpu, const Rates& rates)
      : candidate_(candidate),
        tiling_(candidate.tiling),
        sizes_(sizes),
        gpu_(gpu),
        rates_(rates),
        matrices_(sizes.matrices()),
        row_tiles_(ceil_div(sizes.row_tiles(tiling_.rows()), int64_t{tiling_.tiles_along_m()})),
        tiles_(row_tiles_ * candidate.column_tiles * sizes.batch),
        steps_(step_count(tiling_, sizes.k, candidate.operand_dtype)) {
    if (tiling_.architecture->mma == Mma::Wgmma) count_mainloop();
  }

  int64_t tiles() const { return tiles_; }
  int64_t steps() const { return steps_; }
  WorkShares<int64_t> shares(int k_splits) const {
    return share_work<int64_t>(tiling_, k_splits, tiles_, steps_, candidate_.together,
                               resident_workers(tiling_, k_splits, gpu_));
  }
  double cycles(const WorkShares<int64_t>& shares) const {
    return candidate_.penalty * (tiling_.architecture->mma == Mma::Wgmma ? wgmma_cycles(shares) : mma_sync_cycles());
  }

 private:
  void count_mainloop() {
    const double rows = real(sizes_.rows);
    const double matrices = real(matrices_);
    const double columns = real(candidate_.columns);
    const double row_blocks = real(row_tiles_ * tiling_.tiles_along_m());
    const double column_blocks = real(candidate_.column_tiles * tiling_.tiles_along_n());
    // The K blocks of all batches, for each multiprocessor.
    const double depth = real(sizes_.batch * steps_ * tiling_.k_blocks) / gpu_.multiprocessors;

    const double stored_lines = real(sizes_.batch * sizes_.k * ir::bytes_of(candidate_.operand_dtype)) / kLineBytes;
    const double stored_bytes = stored_lines * kLineBytes * (rows + matrices * columns);
    const double uncached =
        stored_bytes * stored_bytes / (stored_bytes * stored_bytes + rates_.cached_bytes * rates_.cached_bytes);
    const double a_copies = uncached + rates_.second_half_a * (1 - 1 / real(candidate_.column_tiles));
    const double second_half_b = rates_.second_half + (tiling_.tiles_along_n() > 1 ? rates_.second_half_apart : 0);
    const double b_copies = uncached + second_half_b * std::max(0.0, 1 - matrices / real(row_tiles_));
    const double memory_lines = stored_lines * (rows * a_copies + matrices * columns * b_copies);

    // wgmma reads both operands from shared memory, which limits it where they are narrow.
    const int left = tiling_.swapped ? tiling_.columns() : tiling_.rows();
    const int right = tiling_.swapped ? tiling_.rows() : tiling_.columns();
    const double mma = left * std::max(right, 32 + right / 2) / 32.0;
    const int64_t boxed_rows = candidate_.form.k_major_a ? sizes_.rows : round_up(sizes_.rows, kTransposedBoxLines);
    const double loaded_rows = rows + rates_.partial_box * (real(boxed_rows) - rows);
    const double filled = std::min<double>(tiling_.loaded_rows, loaded_rows) + tiling_.loaded_columns;
    const int boxes = (candidate_.form.k_major_a ? 1 : tiling_.loaded_rows / kTransposedBoxLines) +
                      (candidate_.form.k_major_b ? 1 : tiling_.loaded_columns / kTransposedBoxLines);
    const double latency = rates_.cached_latency + uncached * (rates_.load_latency - rates_.cached_latency) +
                           (tiling_.multicasts() ? rates_.multicast_latency : 0);
    const double gathered = (candidate_.gathers_a ? std::min<double>(tiling_.loaded_rows, rows / matrices) : 0) +
                            (candidate_.gathers_b ? tiling_.loaded_columns : 0);
    step_ = tiling_.k_blocks *
            overlapped(rates_.mma * mma, rates_.fill * filled + rates_.box * boxes, rates_.gather * gathered);
    step_latency_ = latency / (candidate_.stages - 1);

    // A warpgroup with no rows multiplies nothing, and a ping-pong one skips the empty half of a group's last tile.
    const bool skips_halves = sizes_.row_groups > 0 && tiling_.warp_schedule == WarpSchedule::PingPong;
    const double warpgroup_rows = tiling_.swapped ? tiling_.rows() : skips_halves ? 64 : 64 * tiling_.mma_tiles;
    const double multiplied_rows = warpgroup_rows * (std::ceil(rows / warpgroup_rows) + (matrices - 1) / 2);
    if (skips_halves && !tiling_.multicasts()) step_ *= std::min(1.0, multiplied_rows / (row_blocks * tiling_.rows()));
    const double multiplied = multiplied_rows * column_blocks * tiling_.columns() / 32;
    const double padding = 1.0 * tiling_.loaded_columns / tiling_.columns();
    const double a_lines = rows * column_blocks;
    const double b_lines = columns * padding * row_blocks;
    const double a_fetched = a_lines / tiling_.tiles_along_n();
    const double b_fetched = b_lines / tiling_.tiles_along_m() * (padding > 1 ? 1 + rates_.misaligned : 1);
    energy_ = depth * (multiplied * (rates_.mma_energy + rates_.operand_energy * (0.5 + 32.0 / right)) +
                       rates_.fill_energy * (a_lines + b_lines) + rates_.l2_energy * (a_fetched + b_fetched)) +
              rates_.memory_energy * memory_lines / gpu_.multiprocessors;

    const bool tall = std::min<double>(rows / matrices, kBandRows) > columns;
    const double a_weight = loaded_rows / rows * (tall ? rates_.tall_fetch : rates_.shared_fetch) *
                            (tiling_.tiles_along_n() > 1 ? rates_.multicast_fetch : 1);
    const double b_weight = (tall ? rates_.shared_fetch : 1) *
                            (candidate_.form.k_major_b ? 1 : rates_.transposed_fetch) *
                            (tiling_.tiles_along_m() > 1 ? rates_.multicast_fetch : 1);
    const double fetched = a_weight * a_fetched + b_weight * b_fetched;
    moving_ = overlapped(rates_.l2 * depth * fetched, rates_.memory * memory_lines * kLineBytes / gpu_.memory_gbps);
  }

  // Moving sums through shared memory, to transpose them or to add up a split.
  double exchange_cycles(const WorkShares<int64_t>& shares) const {
    // Swapped sums all move, even those of rows past M.
    const int64_t rows =
        tiling_.swapped ? tiling_.loaded_rows : std::min<int64_t>(tiling_.loaded_rows, round_up(sizes_.rows, 8));
    const double elements = real(tiling_.accumulators * rows * tiling_.columns());
    const double swapping = tiling_.swapped ? rates_.swap + rates_.swap_element * elements : 0;
    if (shares.whole_tiles == tiles_) return swapping;
    const double splits = real(shares.k_splits);
    // A block that finishes a strip reads it from each other block, and few strips cannot be shared out evenly.
    const double strips = real(std::min<int64_t>(tiling_.strips(), ceil_div(sizes_.rows, kSubtileRows)));
    const double crossing = elements * (splits - 1) * std::ceil(strips / splits) / strips;
    if (tiling_.splits_in_memory) {
      const double written = elements * real(shares.split_items * tiling_.item_blocks()) / gpu_.multiprocessors;
      return swapping + rates_.spread + rates_.spread_peer * splits + rates_.spread_read * crossing +
             (rates_.spread_write + (tiling_.swapped ? rates_.swapped_write : 0)) * written;
    }
    return swapping + rates_.split + rates_.split_peer * splits + rates_.split_element * crossing;
  }

  double wgmma_cycles(const WorkShares<int64_t>& shares) const {
    const bool solo = tiling_.warp_schedule == WarpSchedule::Solo;
    const int64_t at_once = std::min(shares.workers, resident_workers(tiling_, shares.k_splits, gpu_));
    const double whole_waves = real(ceil_div(shares.whole_tiles, at_once));
    const double split_waves = real(ceil_div(shares.split_items, at_once));
    double waves = whole_waves + split_waves;
    double steps = whole_waves * real(steps_) + split_waves * real(ceil_div(steps_, shares.k_splits));
    double step = step_;
    if (solo && shares.workers > at_once) {
      // Two solo blocks share a multiprocessor, and cover each other's latencies.
      const double pairs = std::ceil(waves / 2);
      steps *= pairs / waves, step *= 2, waves = pairs * (1 + rates_.crowding);
    }
    const double slowest = steps * overlapped(step, step_latency_);
    const double idle = std::max(0.0, 1 - real(shares.blocks) / gpu_.multiprocessors);
    const double moving = moving_ * (shares.cluster_blocks == 1 ? 1 + rates_.uneven * idle : 1);
    double mainloop = overlapped(slowest, energy_ + rates_.idle_energy * slowest, moving);
    // Promotion waits for each step, which only a second warpgroup on the same tile can cover.
    if (ir::is_float8(candidate_.operand_dtype))
      mainloop *= tiling_.warp_schedule == WarpSchedule::Cooperative ? 1.1 : 1.6;

    // In a reduction across blocks, a load that delays one tile delays every tile of its row.
    const double waiting = rates_.tile + (candidate_.together > 1 ? 3000 + 1000.0 * candidate_.late_subtiles
                                                                  : 150.0 * candidate_.late_subtiles);
    const double stored = real(std::min<int64_t>(tiling_.rows(), sizes_.rows) * tiling_.columns());
    const double storing = rates_.column * tiling_.mma_tiles * tiling_.columns() + rates_.store * stored;
    const double start = rates_.start + (solo ? 0 : rates_.large_start) +
                         (tiling_.multicasts() ? rates_.multicast_start : 0) + exchange_cycles(shares) +
                         rates_.last_store * stored * (1 - idle);
    const double epilogue = candidate_.epilogue;
    if (tiling_.warp_schedule == WarpSchedule::PingPong) {
      // Ping-pong hides an epilogue's latency, but not its issue slots.
      const double each = mainloop / waves;
      const double clock = sizes_.rows > tiling_.rows() ? rates_.ping_pong_clock / tiling_.mma_tiles * each : 0;
      const double latency = 2.15 * epilogue + storing + waiting;
      const double gap = std::max(epilogue + clock + rates_.ping_pong_gap, (latency - each) / 2);
      // A block that waits for the rest of its row holds up the other block of its cluster too.
      const double holding = candidate_.together > 1 && tiling_.multicasts() ? 600 : 0;
      return start + mainloop + (waves - 1) * (gap + holding) + latency;
    }
    // Warps that share a scheduler hide some of each other's latency.
    const double issuing =
        tiling_.swapped ? std::max(2.15 * real(ceil_div(tiling_.strips(), tiling_.warps)), 0.46 * tiling_.strips())
                        : std::max(2.15, 0.46 * tiling_.warps);
    const double restarts = tiling_.swapped ? (whole_waves + split_waves - 1) * start : 0;
    return start + mainloop + restarts + waves * ((solo ? 2 : 1) * issuing * epilogue + storing + waiting);
  }

  // Shared memory is the limit: each warp reads all of B.
  double mma_sync_cycles() const {
    const int warps = tiling_.consumer_warps();
    const int columns = tiling_.block_tiles * tiling_.columns();
    const double lines_moved =
        warps * (kSubtileRows * tiling_.mma_tiles + tiling_.columns()) + tiling_.rows() + columns;
    const double multiplying =
        tiling_.rows() * columns / 32.0 * (ir::bytes_of(candidate_.operand_dtype) > 2 ? 4 : 1.25);
    const int resident_warps = candidate_.resident_blocks * warps;
    // A stage of float32 is twice as deep as one of float64, and each element that a warp reads is converted.
    const bool converts = tiling_.architecture->widens_float32 && candidate_.operand_dtype == DType::Float32;
    const double step = (converts ? 2 * multiplying + lines_moved / 2 : std::max(lines_moved, multiplying)) *
                        (resident_warps < 8 ? 1.3 : 1) * (candidate_.stages < 3 ? 1.2 : 1);
    const double overlap = resident_warps > warps ? 0.5 : 1;
    return real(ceil_div(tiles_, gpu_.multiprocessors)) *
           (real(steps_) * step + overlap * (candidate_.epilogue * warps / 2 + 2000));
  }

  const Candidate& candidate_;
  const Tiling& tiling_;
  const ProductSizes& sizes_;
  const Gpu& gpu_;
  const Rates& rates_;
  int64_t matrices_;
  int64_t row_tiles_;
  int64_t tiles_;
  int64_t steps_;
  double step_ = 0;  // one block's time for a stage, if its operands are never late
  double step_latency_ = 0;
  double energy_ = 0;  // the time in which the card's power pays for the whole product
  double moving_ = 0;  // the time that L2 and memory need for its operands
};

// Whether a tile could be the best for so many rows. This only saves time, once `most_rows` is met.
bool suits(const Candidate& candidate, const ProductSizes& sizes) {
  const Tiling& tiling = candidate.tiling;
  const int64_t rows = sizes.rows;
  if (rows > tiling.most_rows()) return false;
  if (tiling.tiles_along_m() > 1) return rows > tiling.rows() * sizes.matrices();
  const bool has_shorter = tiling.warp_schedule == WarpSchedule::Solo && candidate.form.k_major_a;
  return !has_shorter || tiling.loaded_rows == kSubtileRows || 2 * rows > tiling.loaded_rows;
}

}  // namespace

double estimate_cycles(const Candidate& candidate, int k_splits, const ProductSizes& sizes, const Gpu& gpu,
                       const Rates& rates) {
  const Estimate estimate(candidate, sizes, gpu, rates);
  return estimate.cycles(estimate.shares(k_splits));
}

std::vector<Choice> estimate_choices(std::span<const Candidate> candidates, const ProductSizes& sizes, const Gpu& gpu,
                                     const Rates& rates) {
  std::vector<Choice> choices;
  for (int index = 0; index < length(candidates); ++index) {
    const Candidate& candidate = candidates[index];
    for (int k_splits = 1; candidate.tiling.decodes() && k_splits <= candidate.most_k_splits; ++k_splits) {
      if (const std::optional<double> cycles = estimate_decoding(candidate, k_splits, sizes, gpu))
        choices.push_back({index, k_splits, *cycles});
    }
    if (candidate.tiling.decodes() || !suits(candidate, sizes)) continue;
    const Estimate estimate(candidate, sizes, gpu, rates);
    for (int k_splits = 1; k_splits <= std::min<int64_t>(candidate.most_k_splits, estimate.steps()); ++k_splits) {
      const WorkShares<int64_t> shares = estimate.shares(k_splits);
      // Many waves of blocks pay only where a short, swapped tile fits each group of rows.
      const bool may_have_waves = !candidate.tiling.architecture->is_persistent || sizes.row_groups > 0;
      if (!may_have_waves && shares.blocks > int64_t{2} * gpu.multiprocessors) break;
      const bool is_split = shares.split_items > 0 && shares.k_splits == k_splits;
      if (!is_split && (k_splits > 1 || candidate.tiling.splits_in_memory)) continue;
      choices.push_back({index, k_splits, estimate.cycles(shares)});
    }
  }
  return choices;
}

}  // namespace postlude::codegen::cuda
