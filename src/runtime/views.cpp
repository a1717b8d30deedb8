#include "runtime/views.hpp"

#include <numeric>

#include "ir/dtype.hpp"
#include "postlude/error.hpp"
#include "support/numeric.hpp"
#include "support/overlap.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

using namespace ir;

bool is_absent(const Buffer& buffer) { return buffer.by_value || contains(buffer.shape, 0); }

// The offsets of a view's lowest and highest bytes from its first element.
std::pair<Int128, Int128> byte_range(const Buffer& buffer) {
  const int bytes = bytes_of(buffer.dtype);
  Int128 low = 0;
  Int128 high = bytes - 1;
  for (int dim = 0; dim < length(buffer.shape); ++dim) {
    const Int128 reach = Int128{buffer.strides[dim].value()} * (buffer.shape[dim].value() - 1) * bytes;
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

// Whether two views share a byte. `gap` is how far the second starts after the first.
std::optional<bool> overlap(const Buffer& first, const Buffer& second, int64_t gap) {
  // Nearly all pairs lie apart, and a call that writes an argument asks about each, so those skip the solver.
  const auto [first_low, first_high] = byte_range(first);
  const auto [second_low, second_high] = byte_range(second);
  if (gap + second_low > first_high || gap + second_high < first_low) return false;
  std::vector<Multiples> terms = {{1, 1 - bytes_of(second.dtype), bytes_of(first.dtype) - 1}};
  for (int dim = 0; dim < length(first.shape); ++dim)
    terms.push_back({first.strides[dim].value() * bytes_of(first.dtype), 0, first.shape[dim].value() - 1});
  for (int dim = 0; dim < length(second.shape); ++dim)
    terms.push_back({second.strides[dim].value() * bytes_of(second.dtype), 1 - second.shape[dim].value(), 0});
  return can_sum_to(std::move(terms), gap);
}

}  // namespace

Buffer buffer_of(std::string name, const TensorView& view) {
  const auto bad = [&](std::string_view why) {
    return ArgumentError(text_of(name, " of shape ", to_string(view.shape), " ", why));
  };
  if (std::ranges::any_of(view.shape, [](int64_t extent) { return extent < 0; })) throw bad("has a negative extent");
  if (!view.strides.empty() && view.strides.size() != view.shape.size())
    throw bad(text_of("cannot have strides ", to_string(view.strides)));
  const auto alignment =
      static_cast<int>(std::gcd(reinterpret_cast<KernelArgument>(view.data), KernelArgument{kFullAlignment}));
  if (element_count(view.shape) > 0 && alignment < bytes_of(view.dtype))
    throw bad(text_of("is not aligned to a whole ", name_of(view.dtype)));
  Sizes strides = view.strides.empty() ? contiguous_strides(view.shape) : Sizes(view.strides);
  for (int dim = 0; dim < length(strides); ++dim) {
    if (view.shape[dim] == 1) strides[dim] = 1;  // frameworks leave anything there
  }
  return {std::move(name), view.dtype, view.shape, std::move(strides), alignment};
}

std::vector<BufferId> find_overlaps(const Signature& signature, std::span<const KernelArgument> arguments,
                                    BufferId input) {
  std::vector<BufferId> found;
  for (BufferId id = 0; id < signature.result(0) && !is_absent(signature.buffers[input]); ++id) {
    const auto gap = static_cast<int64_t>(arguments[input] - arguments[id]);
    const Buffer& other = signature.buffers[id];
    if (id != input && !is_absent(other) && overlap(other, signature.buffers[input], gap) != false) found.push_back(id);
  }
  return found;
}

std::vector<std::pair<BufferId, BufferId>> find_aliases(const Signature& signature,
                                                        std::span<const KernelArgument> arguments, int operand_count) {
  std::vector<std::pair<BufferId, BufferId>> aliases;
  for (BufferId id = signature.result(0); id < length(signature.buffers); ++id) {
    const Buffer& result = signature.buffers[id];
    if (is_absent(result)) continue;
    if (overlaps_itself(result.shape.values(), result.strides.values()) != false) {
      throw ArgumentError(text_of(result.name, " has strides ", to_string(result.strides),
                                  ", which put several of its elements in one place"));
    }
    for (BufferId other_id = 0; other_id < id; ++other_id) {
      const Buffer& other = signature.buffers[other_id];
      const auto gap = static_cast<int64_t>(arguments[id] - arguments[other_id]);
      if (is_absent(other)) continue;
      if (other_id >= operand_count && other_id < signature.input_count && gap == 0 && other.dtype == result.dtype &&
          other.shape == result.shape && other.strides == result.strides) {
        aliases.emplace_back(other_id, id);
      } else if (overlap(other, result, gap) != false) {
        throw ArgumentError(text_of(result.name, " overlaps ", other.name,
                                    "; an output may share memory only with an argument, as the very same view"));
      }
    }
  }
  return aliases;
}

}  // namespace postlude::runtime
