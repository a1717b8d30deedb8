#include "targets/cuda/schedule/shortlists.hpp"

#include <bit>

#include "support/fork_safety.hpp"
#include "support/invariant.hpp"

namespace postlude::codegen::cuda {
namespace {

constexpr int kSamples = 32;         // in a range
constexpr double kTolerance = 1.01;  // a candidate suits a size at which it is this near the fastest
constexpr std::size_t kMostRemembered = 256;

// The steps are odd, so each size visits all of its samples, and no two of them rise together.
int64_t sample(int64_t above, int64_t most, int index, int step) {
  return most - (most - above) * (index * step % kSamples) / kSamples;
}

}  // namespace

// An M-major A is a weight gradient's, whose rows are a model's width and do not vary. They get a narrow range.
Shortlists::Range Shortlists::range_of(const ProductSizes& sizes) const {
  const bool rows_vary = candidates_[0].form.k_major_a;
  const int64_t rows = rows_vary ? power_of_two_from(sizes.rows) : round_up(sizes.rows, int64_t{kSubtileRows});
  const ProductSizes most{std::max<int64_t>(rows, kSubtileRows), power_of_two_from(sizes.k),
                          power_of_two_from(sizes.batch), sizes.row_groups};
  const bool is_narrow = !rows_vary || most.rows == kSubtileRows;
  return {{is_narrow ? most.rows - kSubtileRows : most.rows / 2, most.k / 2, most.batch / 2, most.row_groups}, most};
}

// It takes the candidate that suits the most samples, until each sample has one.
Shortlists::Shortlist Shortlists::draw_up(const Range& range) const {
  const auto& [above, most] = range;
  std::vector<std::uint64_t> suited(candidates_.size());  // a bit for each sample
  std::vector<double> merits(candidates_.size());
  for (int i = 0; i < kSamples; ++i) {
    const ProductSizes sizes{sample(above.rows, most.rows, i, 1), sample(above.k, most.k, i, 7),
                             sample(above.batch, most.batch, i, 5), most.row_groups};
    const std::vector<Choice> choices = estimate_choices(candidates_, sizes, gpu_);
    expect(!choices.empty(), "some tile fits in shared memory");
    const double least = std::ranges::min(choices, {}, &Choice::cycles).cycles;
    for (const Choice& choice : choices) {
      if (choice.cycles > kTolerance * least) continue;
      suited[choice.candidate] |= 1ULL << i;
      merits[choice.candidate] += least / choice.cycles;
    }
  }
  Shortlist shortlist;
  for (std::uint64_t left = (1ULL << kSamples) - 1; left != 0; left &= ~suited[shortlist.places.back()]) {
    const auto rank = [&](int place) { return std::pair(std::popcount(suited[place] & left), merits[place]); };
    int best = 0;
    for (int place = 1; place < length(candidates_); ++place) best = rank(place) > rank(best) ? place : best;
    shortlist.candidates.push_back(candidates_[best]);
    shortlist.places.push_back(best);
  }
  return shortlist;
}

Choice Shortlists::fastest(const ProductSizes& sizes) {
  expect(!candidates_.empty(), "some tile fits in shared memory");
  const Range range = range_of(sizes);
  const std::array key = {range.most.rows, range.most.k, range.most.batch, range.most.row_groups};
  std::shared_ptr<const Shortlist> shortlist = [&] {
    const std::lock_guard lock(memo_mutex());
    const auto found = known_.find(key);
    return found == known_.end() ? nullptr : found->second;
  }();
  if (!shortlist) {
    shortlist = std::make_shared<const Shortlist>(draw_up(range));
    const std::lock_guard lock(memo_mutex());
    if (known_.size() == kMostRemembered) known_.clear();
    known_[key] = shortlist;
  }
  const std::vector<Choice> choices = estimate_choices(shortlist->candidates, sizes, gpu_);
  // Some tiles are only for a few waves and others only for many rows, so a size between two samples may suit none.
  if (choices.empty()) return std::ranges::min(estimate_choices(candidates_, sizes, gpu_), {}, &Choice::cycles);
  Choice best = std::ranges::min(choices, {}, &Choice::cycles);
  best.candidate = shortlist->places[best.candidate];
  return best;
}

}  // namespace postlude::codegen::cuda
