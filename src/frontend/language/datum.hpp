#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "postlude/value.hpp"
#include "sizes/guards.hpp"

namespace postlude::language {

class Tensor;
struct Datum;
using Data = std::vector<Datum>;

struct None {};
struct Ellipsis {};

struct Slice {
  std::optional<Size> start;
  std::optional<Size> stop;
  std::optional<int64_t> step;
};

/// A tuple or a list.
class Tuple {
 public:
  explicit Tuple(Data items, bool is_list = false);

  /// Throws an UnsupportedError if `extend` was called.
  const Data& items() const;
  bool is_list() const;

  /// Notes that `+=` has made a longer one. Python would lengthen a list under its other names too.
  void extend() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  int depth_ = 1;
};

/// What an expression gives. All but a `Value` are known while tracing.
struct Datum : std::variant<None, Ellipsis, bool, Size, double, std::string_view, DType, Value, Tuple, Slice> {
  using variant::variant;
  Datum(int64_t number) : variant(Size(number)) {}  // NOLINT(google-explicit-constructor): as for the other kinds

  template <class T>
  const T* get() const {
    return std::get_if<T>(this);
  }
  template <class T>
  bool is() const {
    return get<T>() != nullptr;
  }

  /// A number that a call passes by value, or one computed from such numbers.
  bool is_run_time_number() const;

  /// "a tuple", "None" and so on, for errors.
  std::string kind() const;

  // Each of these throws an UnsupportedError if the datum is of another kind.

  /// A tensor or a number.
  Value value() const;
  std::vector<Value> values() const;
  Size size() const;
  /// The trace then holds only for this number.
  int64_t integer() const;
  /// A tuple of integers, or just one.
  Sizes sizes() const;
  int dim() const;
  Dims dims() const;
  double real() const;
  bool flag() const;
  DType dtype() const;
  const Data& items() const;

  /// The object that a tensor is. It has the tensor's present value, which `+=` may have changed since this was made.
  std::shared_ptr<Tensor> tensor{};
};

/// For guards that the text itself causes, which an export then checks.
inline sizes::Branch branch_of_text() { return sizes::Branch("its text"); }

template <class Range>
Tuple tuple_of(const Range& items) {
  return Tuple(Data(items.begin(), items.end()));
}

}  // namespace postlude::language
