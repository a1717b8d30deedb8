#pragma once

#include "runtime/symbolic_call.hpp"

namespace postlude::runtime {

/// One trace, with the plans that have been made of it. A call at a new size only checks their guards, and is planned
/// if none holds. Any thread may use it.
class Plans {
 public:
  explicit Plans(Traced traced);

  const Traced& traced() const { return traced_; }
  const Request& request() const { return traced_.request; }
  /// It is empty unless the trace holds for a call with these numbers.
  std::optional<std::vector<TensorSpec>> results_at(std::span<const int64_t> numbers) const;
  /// With constant sizes. The trace must hold for these numbers.
  ir::Signature signature_at(std::span<const int64_t> numbers) const;
  /// Adds the positions at which these numbers are not what the trace has.
  void note_differences(std::span<const int64_t> numbers, Positions& varying) const;

  /// The request whose examples are these numbers, for which the trace must hold.
  Request request_at(const Shape& numbers) const { return with_examples(request(), numbers); }

  using Aliases = decltype(ir::Signature::aliases);
  Compiled compile(const Shape& numbers, const Aliases& aliases, int multiprocessors, const SampleCall& call);

 private:
  struct Entry {
    Aliases aliases;
    int multiprocessors;
    Loaded loaded;
  };
  struct BufferSlots {
    std::vector<sizes::Evaluator::Slot> shape;
    std::vector<sizes::Evaluator::Slot> strides;
  };
  using Entries = std::vector<std::shared_ptr<const Entry>>;

  Traced traced_;
  sizes::Evaluator evaluator_;
  std::vector<BufferSlots> slots_;  // for each buffer of the signature
  std::shared_ptr<const Entries> entries_ =
      std::make_shared<Entries>();  // the oldest first, whose choosers remember the most
};

}  // namespace postlude::runtime
