#pragma once

#include <array>
#include <map>

#include "targets/cuda/schedule/cost_model.hpp"

namespace postlude::codegen::cuda {

/// Chooses among a product's hundreds of candidates quickly. Sizes fall into ranges, each of which has a shortlist of
/// the few candidates that between them suit all of it. That also keeps down the kernels that a new batch size can
/// compile. The choice depends on the sizes alone, and any thread may ask.
class Shortlists {
 public:
  Shortlists(std::vector<Candidate> candidates, const Gpu& gpu) : candidates_(std::move(candidates)), gpu_(gpu) {}

  const std::vector<Candidate>& candidates() const { return candidates_; }
  Choice fastest(const ProductSizes& sizes);

 private:
  struct Shortlist {
    std::vector<Candidate> candidates;
    std::vector<int> places;  // among all the candidates
  };
  struct Range {
    ProductSizes above;  // each size is greater than this one's
    ProductSizes most;
  };

  Range range_of(const ProductSizes& sizes) const;
  Shortlist draw_up(const Range& range) const;

  std::vector<Candidate> candidates_;
  Gpu gpu_;
  std::map<std::array<int64_t, 4>, std::shared_ptr<const Shortlist>> known_;
};

}  // namespace postlude::codegen::cuda
