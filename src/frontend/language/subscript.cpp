#include <limits>

#include "frontend/dimensions.hpp"
#include "frontend/language/operators.hpp"
#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

constexpr int64_t kPastAnyEnd = std::numeric_limits<int64_t>::max() / 2;

struct Bounds {
  Size start;
  Size stop;
  int64_t step;
};

Bounds bounds_of(const Slice& range) {
  const auto bounded = [](const Size& number) {
    return number.is_constant() ? clamp(number, -kPastAnyEnd, kPastAnyEnd) : number;
  };
  const int64_t step = bounded(range.step.value_or(1)).value();
  if (step == 0) throw ArgumentError("a slice's step cannot be zero");
  const int64_t last = step > 0 ? kPastAnyEnd : -kPastAnyEnd;
  return {bounded(range.start.value_or(-last)), bounded(range.stop.value_or(last)), step};
}

Size position_in(const Size& extent, const Size& index) {
  if (index < -extent || index >= extent)
    throw ArgumentError(text_of("index ", index, " is out of range for a size of ", extent));
  return index < 0 ? index + extent : index;
}

Datum of_tuple(const Tuple& tuple, const Datum& key) {
  const Data& items = tuple.items();
  const int64_t count = length(items);
  if (!key.is<Slice>()) return items[position_in(count, key.integer()).value()];
  const auto [start, stop, step] = bounds_of(*key.get<Slice>());
  const int64_t end = frontend::resolve_bound(Datum(stop).integer(), count, step).value();
  Data taken;
  for (int64_t i = frontend::resolve_bound(Datum(start).integer(), count, step).value(); step > 0 ? i < end : i > end;
       i += step)
    taken.push_back(items[i]);
  return Tuple(std::move(taken), tuple.is_list());
}

Value select(const Value& x, int dim, const Size& index) {
  Sizes shape = shape_of(x);
  const Size position = position_in(shape[dim], index);
  shape.erase(shape.begin() + dim);
  return reshape(slice(x, dim, position, position + 1), shape);
}

Value take(const Value& x, int dim, const Value& indices) {
  if (indices.dtype() == DType::Bool)
    throw UnsupportedError("indexing by a mask gives a shape that depends on the data; use where");
  if (indices.dtype() == DType::UInt8)
    throw UnsupportedError("PyTorch takes a uint8 index for a mask; for positions, convert it with .to(int64)");
  if (!ir::is_integer(indices.dtype())) return index_select(x, dim, indices);  // which refuses them
  frontend::Trace& trace = frontend::Trace::current();
  const Value wide = frontend::relabel(indices, DType::Int64);
  return index_select(x, dim, where(wide < 0, wide + trace.wrap(trace.graph().size(shape_of(x)[dim])), wide));
}

Value of_tensor(Value x, const Data& keys) {
  const auto count = [&]<class T>() { return static_cast<int>(std::ranges::count_if(keys, &Datum::is<T>)); };
  const int ellipses = count.operator()<Ellipsis>();
  const int spare = length(shape_of(x)) - (length(keys) - ellipses - count.operator()<None>());
  if (spare < 0 || ellipses > 1)
    throw ArgumentError(text_of("too many indices for shape ", ir::to_string(shape_of(x))));
  if (count.operator()<Value>() > 1) throw UnsupportedError("only one index can be a tensor; use gather");
  int dim = 0;
  for (const Datum& key : keys) {
    if (key.is<Ellipsis>()) {
      dim += spare;
    } else if (key.is<None>()) {
      x = frontend::unsqueeze(x, dim++);
    } else if (key.is<Slice>()) {
      const auto [start, stop, step] = bounds_of(*key.get<Slice>());
      x = slice(x, dim++, start, stop, step);
    } else if (key.is<Value>()) {
      x = take(x, dim, key.value());
      dim += length(shape_of(key.value()));
    } else {
      x = select(x, dim, key.size());
    }
  }
  return x;
}

}  // namespace

Datum subscript(const Datum& x, const Datum& key) {
  if (x.is<Tuple>()) return of_tuple(*x.get<Tuple>(), key);
  return of_tensor(x.value(), key.is<Tuple>() ? key.items() : Data{key});
}

}  // namespace postlude::language
