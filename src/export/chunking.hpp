#pragma once

#include "export/native/listing.hpp"
#include "export/scalable.hpp"

namespace postlude::exporting {

/// Part of a call, as an ordinary request with where each of its buffers lies.
struct Step {
  runtime::Request request;
  std::vector<native::Binding> bindings;
};

/// Rewrites a call as passes over chunks of its rows, and then a last step that has no rows. A reduction across rows
/// becomes a running total. One that rows use again calls for a further pass, which computes the product again.
class Chunking {
 public:
  /// Throws FixedRows if some position cannot be counted on from chunk to chunk.
  explicit Chunking(const Scalable& scalable);

  int pass_count() const { return pass_count_; }
  int64_t totals_bytes() const { return totals_bytes_; }
  bool needs_finish() const;

  /// One chunk of `rows` in a call of `all_rows`. The pass numbered `pass_count()` is the last step.
  Step step(int pass, int64_t rows, int64_t all_rows) const;

 private:
  class Builder;

  void add_total(ir::NodeId id);

  const Scalable& scalable_;
  const ir::Graph& graph_;
  std::vector<ir::NodeId> order_;
  std::vector<int> passes_before_;       // that must end before a node is known
  std::map<ir::NodeId, Shape> offsets_;  // of each value of each total
  int pass_count_ = 1;
  int64_t totals_bytes_ = 0;
};

}  // namespace postlude::exporting
