#include "runtime/views.hpp"

#include <numeric>

#include "ir/dtype.hpp"
#include "postlude/error.hpp"
#include "support/overlap.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

using namespace ir;

bool is_absent(const Buffer& buffer) { return buffer.by_value || contains(buffer.shape, 0); }

// Whether two views share a byte. `gap` is how far the second starts after the first.
std::optional<bool> overlap(const Buffer& first, const Buffer& second, int64_t gap) {
  std::vector<Multiples> terms = {{1, 1 - bytes_of(second.dtype), bytes_of(first.dtype) - 1}};
  for (int dim = 0; dim < length(first.shape); ++dim)
    terms.push_back({first.strides[dim].value() * bytes_of(first.dtype), 0, first.shape[dim].value() - 1});
  for (int dim = 0; dim < length(second.shape); ++dim)
    terms.push_back({second.strides[dim].value() * bytes_of(second.dtype), 1 - second.shape[dim].value(), 0});
  return can_sum_to(std::move(terms), gap);
}

// The pairs among the first `count` buffers whose ranges of addresses meet, each with the later buffer first, in order.
// Only these can overlap, and a deep function has too many buffers to compare every two on each call.
template <class Matters>
std::vector<std::pair<BufferId, BufferId>> find_neighbours(const Signature& signature,
                                                           std::span<const KernelArgument> arguments, int count,
                                                           Matters matters) {
  struct Range {
    Int128 start;
    Int128 end;
    BufferId buffer;
  };
  std::vector<Range> ranges;
  ranges.reserve(count);
  for (BufferId id = 0; id < count; ++id) {
    const Buffer& buffer = signature.buffers[id];
    if (is_absent(buffer)) continue;
    const int bytes = bytes_of(buffer.dtype);
    Range range{arguments[id], Int128{arguments[id]} + bytes, id};
    for (int dim = 0; dim < length(buffer.shape); ++dim) {
      const Int128 reach = Int128{buffer.strides[dim].value()} * (buffer.shape[dim].value() - 1) * bytes;
      (reach < 0 ? range.start : range.end) += reach;
    }
    ranges.push_back(range);
  }
  std::ranges::sort(ranges, [](const Range& x, const Range& y) { return x.start < y.start; });
  std::vector<std::pair<BufferId, BufferId>> pairs;
  for (auto one = ranges.begin(); one != ranges.end(); ++one) {
    for (auto other = one + 1; other != ranges.end() && other->start < one->end; ++other) {
      if (matters(one->buffer) || matters(other->buffer))
        pairs.emplace_back(std::max(one->buffer, other->buffer), std::min(one->buffer, other->buffer));
    }
  }
  std::ranges::sort(pairs);
  return pairs;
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

std::vector<std::pair<BufferId, BufferId>> find_overlaps(const Signature& signature,
                                                         std::span<const KernelArgument> arguments,
                                                         const std::set<BufferId>& written) {
  const auto is_written = [&](BufferId id) { return written.contains(id); };
  std::vector<std::pair<BufferId, BufferId>> found;
  for (const auto& [later, earlier] : find_neighbours(signature, arguments, signature.result(0), is_written)) {
    const auto gap = static_cast<int64_t>(arguments[later] - arguments[earlier]);
    if (overlap(signature.buffers[earlier], signature.buffers[later], gap) == false) continue;
    if (is_written(earlier)) found.emplace_back(earlier, later);
    if (is_written(later)) found.emplace_back(later, earlier);
  }
  return found;
}

std::vector<std::pair<BufferId, BufferId>> find_aliases(const Signature& signature,
                                                        std::span<const KernelArgument> arguments, int operand_count) {
  for (const Buffer& result : std::span(signature.buffers).subspan(signature.result(0))) {
    if (!is_absent(result) && overlaps_itself(result.shape.values(), result.strides.values()) != false) {
      throw ArgumentError(text_of(result.name, " has strides ", to_string(result.strides),
                                  ", which put several of its elements in one place"));
    }
  }
  const auto is_result = [&](BufferId id) { return id >= signature.result(0); };
  std::vector<std::pair<BufferId, BufferId>> aliases;
  for (const auto& [id, other_id] : find_neighbours(signature, arguments, length(signature.buffers), is_result)) {
    const Buffer& result = signature.buffers[id];
    const Buffer& other = signature.buffers[other_id];
    const auto gap = static_cast<int64_t>(arguments[id] - arguments[other_id]);
    if (other_id >= operand_count && other_id < signature.input_count && gap == 0 && other.dtype == result.dtype &&
        other.shape == result.shape && other.strides == result.strides) {
      aliases.emplace_back(other_id, id);
    } else if (overlap(other, result, gap) != false) {
      throw ArgumentError(text_of(result.name, " overlaps ", other.name,
                                  "; an output may share memory only with an argument, as the very same view"));
    }
  }
  return aliases;
}

}  // namespace postlude::runtime
