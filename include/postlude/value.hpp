#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "postlude/size.hpp"

namespace postlude {

namespace frontend {
class Trace;
}

/// A tensor inside a traced function. It holds no data: using it records what the kernel is to compute.
/// Broadcasting and type promotion are PyTorch's, and a plain number is weakly typed, as it is in Python.
class Value {
 public:
  // NOLINTBEGIN(google-explicit-constructor): numbers stand wherever a value can
  Value(double number);
  template <std::integral Integer>
  Value(Integer number)
      : dtype_(std::same_as<Integer, bool> ? DType::Bool : DType::Int64),
        literal_(static_cast<std::uint64_t>(number)) {}
  Value(const Size& size);
  // NOLINTEND(google-explicit-constructor)

  DType dtype() const { return dtype_; }
  /// A dimension's extent. One that varies between calls, as M does, stays a formula, so a new one needs no new trace.
  Size extent(int dim) const;
  /// Plain numbers. The trace then holds only for these, so prefer `extent`.
  Shape shape() const;

  /// A cast, which rounds.
  Value to(DType dtype) const;
  /// The same bytes as another dtype. Where its width differs, so does the last extent.
  Value view(DType dtype) const;

 private:
  friend class frontend::Trace;
  Value() = default;

  std::uint64_t trace_ = 0;  // zero for a literal, which belongs to no trace
  int node_ = 0;
  DType dtype_ = DType::Float64;
  bool weak_ = true;
  std::uint64_t literal_ = 0;
};

namespace detail {
Value apply(std::string_view operation, const std::vector<Value>& operands);
}

// One function for each row of the operation table: add, exp, erf, where, gelu and so on.
#define POSTLUDE_FUNCTION_1(name) \
  inline Value name(const Value& x) { return detail::apply(#name, {x}); }
#define POSTLUDE_FUNCTION_2(name) \
  inline Value name(const Value& x, const Value& y) { return detail::apply(#name, {x, y}); }
#define POSTLUDE_FUNCTION_3(name) \
  inline Value name(const Value& x, const Value& y, const Value& z) { return detail::apply(#name, {x, y, z}); }
#define POSTLUDE_OPERATION(Id, name, arity, ...) POSTLUDE_FUNCTION_##arity(name)
#include "postlude/detail/operations.def"
#undef POSTLUDE_OPERATION
#undef POSTLUDE_FUNCTION_1
#undef POSTLUDE_FUNCTION_2
#undef POSTLUDE_FUNCTION_3

Value bitwise_not(const Value& x);
Value clamp(const Value& x, const Value& low, const Value& high);
Value leaky_relu(const Value& x, const Value& slope = 0.01);

inline Value operator+(const Value& x, const Value& y) { return add(x, y); }
inline Value operator-(const Value& x, const Value& y) { return sub(x, y); }
inline Value operator*(const Value& x, const Value& y) { return mul(x, y); }
inline Value operator/(const Value& x, const Value& y) { return div(x, y); }
inline Value operator-(const Value& x) { return neg(x); }
inline Value operator==(const Value& x, const Value& y) { return eq(x, y); }
inline Value operator!=(const Value& x, const Value& y) { return ne(x, y); }
inline Value operator<(const Value& x, const Value& y) { return lt(x, y); }
inline Value operator<=(const Value& x, const Value& y) { return le(x, y); }
inline Value operator>(const Value& x, const Value& y) { return gt(x, y); }
inline Value operator>=(const Value& x, const Value& y) { return ge(x, y); }
inline Value operator&(const Value& x, const Value& y) { return bitwise_and(x, y); }
inline Value operator|(const Value& x, const Value& y) { return bitwise_or(x, y); }
inline Value operator^(const Value& x, const Value& y) { return bitwise_xor(x, y); }
inline Value operator~(const Value& x) { return bitwise_not(x); }
inline Value& operator+=(Value& x, const Value& y) { return x = x + y; }
inline Value& operator-=(Value& x, const Value& y) { return x = x - y; }
inline Value& operator*=(Value& x, const Value& y) { return x = x * y; }
inline Value& operator/=(Value& x, const Value& y) { return x = x / y; }

// Layouts. A negative dimension counts from the end.

using Dims = std::vector<int>;

/// One extent may be -1.
Value reshape(const Value& x, Sizes shape);
Value permute(const Value& x, Dims dims);
Value transpose(const Value& x, int first, int second);
/// An extent of -1 stays as it is.
Value expand(const Value& x, Sizes shape);
/// Python's `x[start:stop:step]` along `dim`.
Value slice(const Value& x, int dim, const Size& start, const Size& stop, std::int64_t step = 1);
std::vector<Value> split(const Value& x, const Sizes& extents, int dim);
std::vector<Value> chunk(const Value& x, int count, int dim);
Value cat(const std::vector<Value>& pieces, int dim);
Value stack(const std::vector<Value>& pieces, int dim);
/// Repeats each element `repeats` times along `dim`.
Value repeat_interleave(const Value& x, const Size& repeats, int dim);
/// As in PyTorch, `amounts` has a pair for each dimension from the last: before, then after. A negative one crops.
Value pad(const Value& x, const Sizes& amounts, const Value& fill = 0);
Value arange(const Size& count);
/// An index out of range fails the call.
Value gather(const Value& x, int dim, const Value& indices);
/// Puts the whole shape of `indices` in the place of `dim`.
Value index_select(const Value& x, int dim, const Value& indices);
/// `x`, plus each slice of `values` along `dim` at its index in the line `indices`. The sums repeat their bits.
Value index_add(const Value& x, int dim, const Value& indices, const Value& values);
/// `x`, with each of those slices put at its index instead. Of two at one index, either may win. If the result is the
/// very same view as the argument `x`, only those slices are stored, as a cache needs.
Value index_copy(const Value& x, int dim, const Value& indices, const Value& values);

// Products. The operands share a dtype. Those of 8-bit floats give float32, and those of int8 give int32.

/// Follows PyTorch's rules for batches and vectors.
Value matmul(const Value& a, const Value& b);
/// Rows `ends[g - 1]` to `ends[g]` of `a`, which is (M, K), meet `b[g]`. `b` is (G, K, N), and `ends` is int32.
/// If `b` is (K, N) the groups divide K instead, and the result is (G, M, N), as a weight's gradient needs.
Value grouped_matmul(const Value& a, const Value& b, const Value& ends);

// Reductions.

Value sum(const Value& x, const Dims& dims, bool keepdim = false);
Value prod(const Value& x, const Dims& dims, bool keepdim = false);
Value mean(const Value& x, const Dims& dims, bool keepdim = false);
Value var(const Value& x, const Dims& dims, bool keepdim = false, double correction = 1);
Value amax(const Value& x, const Dims& dims, bool keepdim = false);
Value amin(const Value& x, const Dims& dims, bool keepdim = false);
Value argmax(const Value& x, const Dims& dims, bool keepdim = false);
Value argmin(const Value& x, const Dims& dims, bool keepdim = false);
Value any(const Value& x, const Dims& dims, bool keepdim = false);
Value all(const Value& x, const Dims& dims, bool keepdim = false);
Value logsumexp(const Value& x, const Dims& dims, bool keepdim = false);
Value softmax(const Value& x, int dim);
Value log_softmax(const Value& x, int dim);
/// The `k` largest or smallest values along `dim`, in order, and their indices. NaN is greatest, and of equal values
/// the one with the lower index comes first.
std::pair<Value, Value> topk(const Value& x, const Size& k, int dim = -1, bool largest = true);

// Random numbers. `seed` is an integer, or a tensor of one: make it an argument, and pass another in each call. The
// draws in a function are independent of one another, even from one seed.

/// Uniform, and never 0 or 1.
Value rand(const Sizes& shape, DType dtype, const Value& seed);
Value randn(const Sizes& shape, DType dtype, const Value& seed);
/// With a mean of 1, and never 0.
Value exponential(const Sizes& shape, DType dtype, const Value& seed);
/// Bools that are true with probability `p`, which broadcasts to `shape`.
Value bernoulli(const Sizes& shape, const Value& p, const Value& seed);
/// Zeroes each element with probability `p`, and divides the rest by `1 - p`.
Value dropout(const Value& x, const Value& p, const Value& seed);

}  // namespace postlude
