#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <variant>

#include "postlude/stats.hpp"
#include "postlude/value.hpp"

namespace postlude {

enum class Target : std::uint8_t { Auto, Cpu, Sm80, Sm90, Reference };

struct Options {
  Target target = Target::Auto;  ///< By default, from where the tensors live.
  bool strict = false;           ///< Refuse to store an accumulator-sized intermediate.
  bool tune = false;             ///< Time the candidate schedules, and remember the fastest.
  bool precise = false;          ///< Keep exp, erf and their kin within 4 ulp for narrow operands too.
  bool tf32 = false;             ///< Let float32 operands use a GPU's tensor cores.
};

struct CallOptions {
  void* stream = nullptr;  ///< A cudaStream_t.
  /// Gives memory on the tensors' device, aligned to 256 bytes, which stays the caller's and must last until the
  /// call's work is done. Without one, Postlude allocates and frees it in stream order.
  std::function<void*(std::size_t bytes)> allocate_workspace{};
};

struct Missing {
  DType dtype;
  double fill;
};

/// Stands for a null tensor argument, and reads as `fill`.
inline Missing missing(DType dtype, double fill = 0) { return {dtype, fill}; }

struct PerGroup {
  TensorView values;
};

/// An argument of a grouped product that reaches the epilogue as `values[g]` for each row.
inline PerGroup per_group(TensorView values) { return {std::move(values)}; }

/// A number is passed by value at run time, and is weakly typed.
using Argument = std::variant<TensorView, double, std::int64_t, Missing, PerGroup>;

/// A `b` that is more than one plain matrix. `{gate, up}` are matrices side by side along N.
struct Matrices {
  Matrices(std::initializer_list<TensorView> side_by_side) : views(side_by_side) {}
  explicit Matrices(std::vector<TensorView> side_by_side) : views(std::move(side_by_side)) {}

  std::vector<TensorView> views;
  std::optional<TensorView> ends;
};

/// Rows `ends[g - 1]` to `ends[g]` of `a` meet `b[g]`. `ends` is int32, and is read on the device.
inline Matrices grouped(Matrices b, TensorView ends) {
  b.ends = std::move(ends);
  return b;
}
inline Matrices grouped(const TensorView& b, TensorView ends) { return grouped(Matrices{b}, std::move(ends)); }

enum class ExportFormat : std::uint8_t { Native, Cutlass };

namespace detail {
struct Exportable;
}  // namespace detail

/// What a call would do. The members stay; their contents are diagnostic and may change.
struct Report {
  struct Copy {
    std::string tensor;
    std::string intrinsic;
    Shape box;
  };

  int kernels = 0;  ///< How many launches a call makes.
  std::int64_t workspace_bytes = 0;
  std::map<std::string, std::vector<std::string>> loads;
  std::vector<Copy> copies;
  std::string key;
  std::string source;
  std::string dot;
  std::string text;  ///< All of it, for people.

  /// Writes stand-alone source for the call, at any M, and beside it a C header of the same stem; see docs/export.md.
  /// `path` ends in `.cu` for a GPU and `.cpp` for the CPU, or has no suffix and is given one. Its stem names the entry
  /// points, `<stem>_run` and `<stem>_workspace_bytes`. Only files from an earlier export are replaced.
  /// `architecture` is for CUTLASS: 80, 90 or 100, and by default the target's. Returns the source's path.
  std::string export_to(const std::string& path, ExportFormat format = ExportFormat::Native,
                        int architecture = 0) const;

  std::shared_ptr<const detail::Exportable> exportable;  ///< For `export_to` alone.
};

namespace detail {

struct Function {
  std::function<std::vector<Value>(const std::vector<Value>&)> trace;
  bool is_epilogue;  // whether it takes `a @ b` in the place of a call's first two arguments
  std::vector<std::string> argument_names{};
};

class FusedState;

}  // namespace detail

/// A function, ready to be called on tensors. Copies share their kernels, and any thread may call one.
///
/// Each method takes the arguments as one list, or else `a` and `b` and then the rest, which reads better after `fuse`.
class Fused {
 public:
  Fused(detail::Function function, const Options& options);

  /// Writes to `results`, whose dtypes and strides are honoured. Only a call that loads or tunes a kernel may
  /// synchronise.
  void operator()(const std::vector<Argument>& arguments, const std::vector<TensorView>& results,
                  const CallOptions& options = {}) const;
  void operator()(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments,
                  const std::vector<TensorView>& results, const CallOptions& options = {}) const;
  void operator()(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments,
                  const std::vector<TensorView>& results, const CallOptions& options = {}) const;

  std::vector<TensorSpec> result_specs(const std::vector<Argument>& arguments) const;
  std::vector<TensorSpec> result_specs(const TensorView& a, const TensorView& b,
                                       const std::vector<Argument>& arguments = {}) const;
  std::vector<TensorSpec> result_specs(const TensorView& a, const Matrices& b,
                                       const std::vector<Argument>& arguments = {}) const;

  /// Runs nothing. With a GPU target it takes host views too, and needs no GPU.
  Report explain(const std::vector<Argument>& arguments, const std::vector<TensorView>& results = {}) const;
  Report explain(const TensorView& a, const TensorView& b, const std::vector<Argument>& arguments = {},
                 const std::vector<TensorView>& results = {}) const;
  Report explain(const TensorView& a, const Matrices& b, const std::vector<Argument>& arguments = {},
                 const std::vector<TensorView>& results = {}) const;

  Fused with_options(const Options& options) const;

 private:
  std::shared_ptr<detail::FusedState> state_;
};

namespace detail {

[[noreturn]] void wrong_argument_count(std::size_t given, std::size_t taken, bool is_epilogue);

template <class Results>
std::vector<Value> as_results(const Results& results) {
  if constexpr (std::convertible_to<Results, Value>) {
    return {Value(results)};
  } else if constexpr (std::same_as<Results, std::vector<Value>>) {
    return results;
  } else {
    return std::apply([](const auto&... each) { return std::vector<Value>{each...}; }, results);
  }
}

template <std::size_t>
using Parameter = const Value&;

// Adds parameters until the function takes them.
template <class Callable, std::size_t... I>
Function as_function(Callable callable, bool is_epilogue, std::index_sequence<I...> /*parameters*/) {
  if constexpr (std::invocable<const Callable&, Parameter<I>...>) {
    return {[callable = std::move(callable), is_epilogue](const std::vector<Value>& values) {
              if (values.size() != sizeof...(I)) wrong_argument_count(values.size(), sizeof...(I), is_epilogue);
              return as_results(callable(values[I]...));
            },
            is_epilogue};
  } else if constexpr (sizeof...(I) <= 64) {
    return as_function(std::move(callable), is_epilogue, std::make_index_sequence<sizeof...(I) + 1>{});
  } else {
    static_assert(sizeof...(I) == 0, "the function must take a Value for each of up to 64 arguments");
  }
}

}  // namespace detail

/// `function` takes a `Value` for each of a call's arguments, and may hold any number of products. It returns a
/// `Value`, or a tuple, pair, array or vector of them. It is run once for each new signature, not for each call.
template <class Function>
requires(!std::convertible_to<Function, std::string_view>) Fused jit(Function function, const Options& options = {}) {
  return {detail::as_function(std::move(function), false, std::index_sequence<0>{}), options};
}

/// `text` is in Postlude's language: a `def`, or a lone expression such as `relu(x @ w) @ v`, whose names are its
/// arguments in order of appearance.
Fused jit(std::string_view text, const Options& options = {});

/// As `jit`, for a function that takes `a @ b` in the place of a call's first two arguments.
template <class Function>
requires(!std::convertible_to<Function, std::string_view>) Fused fuse(Function function, const Options& options = {}) {
  return {detail::as_function(std::move(function), true, std::index_sequence<0>{}), options};
}

/// In `text`, the name `accum` stands for `a @ b`, as in `gelu(accum + bias)`.
Fused fuse(std::string_view text, const Options& options = {});

}  // namespace postlude
