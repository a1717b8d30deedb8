#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "postlude/value.hpp"
#include "support/numeric.hpp"

namespace postlude::language {

struct Datum;
using Data = std::vector<Datum>;

struct None {};
struct Ellipsis {};

struct Slice {
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  std::optional<int64_t> step;
};

/// A tuple or a list.
class Tuple {
 public:
  explicit Tuple(Data items);

  const Data& items() const { return *items_; }

 private:
  std::shared_ptr<const Data> items_;
  int depth_ = 1;
};

/// What an expression gives. All but a `Value` are known while tracing.
struct Datum : std::variant<None, Ellipsis, bool, int64_t, double, std::string_view, DType, Value, Tuple, Slice> {
  using variant::variant;

  template <class T>
  const T* get() const {
    return std::get_if<T>(this);
  }
  template <class T>
  bool is() const {
    return get<T>() != nullptr;
  }

  /// "a tuple", "None" and so on, for errors.
  std::string kind() const;

  // Each of these throws an UnsupportedError if the datum is of another kind.

  /// A tensor or a number.
  Value value() const;
  std::vector<Value> values() const;
  int64_t integer() const;
  /// A tuple of integers, or just one.
  Shape integers() const;
  int dim() const;
  Dims dims() const;
  double real() const;
  bool flag() const;
  DType dtype() const;
  const Data& items() const;
};

template <class Range>
Tuple tuple_of(const Range& items) {
  return Tuple(Data(items.begin(), items.end()));
}

}  // namespace postlude::language
