#include "frontend/language/functions.hpp"

#include <array>
#include <limits>
#include <numeric>

#include "frontend/dimensions.hpp"
#include "frontend/language/operators.hpp"
#include "frontend/language/random_functions.hpp"
#include "frontend/pointwise.hpp"
#include "ir/graph.hpp"

namespace postlude::language {
namespace {

using Family = Function::Family;
using Parameter = Function::Parameter;
using namespace std::string_view_literals;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

Dims dims_or_all(const Value& x, const Datum& dim) {
  if (dim.is<Tuple>() && dim.items().empty()) throw UnsupportedError("dim is empty; leave it out to reduce over all");
  if (!dim.is<None>()) return dim.dims();
  Dims all(shape_of(x).size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Function reduction(std::string_view name, Value (*reduce)(const Value&, const Dims&, bool)) {
  return {name,
          {{"x"}, {"dim", None{}}, {"keepdim", false}},
          [reduce](const Data& x) { return reduce(x[0].value(), dims_or_all(x[0].value(), x[1]), x[2].flag()); },
          Family::Reduction};
}

Function cast(std::string_view name, DType dtype) {
  return {name, {{"x"}}, [dtype](const Data& x) { return x[0].value().to(dtype); }};
}

Datum gelu_of(const Data& x) {
  const auto* form = x[1].get<std::string_view>();
  if (form == nullptr || (*form != "none" && *form != "tanh"))
    throw UnsupportedError(text_of("approximate is 'none' or 'tanh', not ", x[1].kind()));
  return *form == "tanh" ? gelu_tanh(x[0].value()) : gelu(x[0].value());
}

// Not by clamping, which would give the curve's slope at -3 and 3. PyTorch gives the straight parts' there.
Value hardswish(const Value& x) { return x * where(x <= -3, 0, where(x >= 3, 6, x + 3)) / 6; }

Datum clamped(const Data& x) {
  const Value raised = x[1].is<None>() ? x[0].value() : clamp_min(x[0].value(), x[1].value());
  return x[2].is<None>() ? raised : clamp_max(raised, x[2].value());
}

// Both Python's float and PyTorch's method.
Datum floated(const Data& x) {
  if (x[0].is_run_time_number()) return x[0].value() * 1.0;
  if (x[0].is<Value>()) return x[0].value().to(DType::Float32);
  if (!x[0].is<std::string_view>()) return x[0].real();
  const std::string_view word = *x[0].get<std::string_view>();
  if (word == "inf" || word == "-inf") return word == "inf" ? kInfinity : -kInfinity;
  if (word == "nan") return kNaN;
  throw UnsupportedError(text_of("float takes 'inf', '-inf' or 'nan', not ", x[0].kind()));
}

// One size stands for as many pieces of that size as fit, and then the rest.
Datum pieces_of(const Data& x) {
  const Value whole = x[0].value();
  if (x[1].is<Tuple>()) return tuple_of(split(whole, x[1].sizes(), x[2].dim()));
  const Size extent = shape_of(whole)[frontend::resolve_dim(x[2].dim(), length(shape_of(whole)))];
  const Size size = x[1].size();
  if (size < 1) throw ArgumentError(text_of("cannot split into pieces of ", size));
  Data pieces;
  for (Size start = 0, stop = 0; start < extent || pieces.empty(); start = stop) {
    stop = start + std::min(size, extent - start);
    pieces.emplace_back(slice(whole, x[2].dim(), start, stop));
  }
  return Tuple(std::move(pieces));
}

Datum chunks_of(const Data& x) {
  const int64_t count = x[1].integer();
  if (count < 1 || count > ir::kMaxChunks) throw ArgumentError(text_of("cannot make ", count, " chunks"));
  return tuple_of(chunk(x[0].value(), static_cast<int>(count), x[2].dim()));
}

// The results are always sorted, which `sorted=False` also allows.
Datum top_k_of(const Data& x) {
  const auto [values, indices] = topk(x[0].value(), x[1].size(), x[2].dim(), x[3].flag());
  return tuple_of(std::array{values, indices});
}

Datum linear_of(const Data& x) {
  const Value weight = x[1].value();
  const Value product = matmul(x[0].value(), shape_of(weight).size() > 1 ? transpose(weight, -1, -2) : weight);
  return x[2].is<None>() ? product : product + x[2].value();
}

Datum padded(const Data& x) {
  if (!x[2].is<std::string_view>() || *x[2].get<std::string_view>() != "constant")
    throw UnsupportedError("pad's only mode is 'constant'; give the fill as value=");
  return pad(x[0].value(), x[1].sizes(), x[3].value());
}

std::vector<Function> composites() {
  const Parameter first_dim = {"dim", int64_t{0}};
  const auto reshaped = [](const Data& x) { return reshape(x[0].value(), x[1].sizes()); };
  const auto viewed = [reshaped](const Data& x) {
    return x[1].is<DType>() ? x[0].value().view(x[1].dtype()) : reshaped(x);
  };
  return {
      {"matmul", {{"a"}, {"b"}}, [](const Data& x) { return matmul(x[0].value(), x[1].value()); }, Family::Product},
      {"linear", {{"x"}, {"weight"}, {"bias", None{}}}, linear_of, Family::Linear},
      {"grouped_matmul",
       {{"a"}, {"b"}, {"ends"}},
       [](const Data& x) { return grouped_matmul(x[0].value(), x[1].value(), x[2].value()); },
       Family::Product},

      {"gelu", {{"x"}, {"approximate", "none"sv}}, gelu_of},
      {"identity", {{"x"}}, [](const Data& x) { return x[0].value(); }},
      {"square", {{"x"}}, [](const Data& x) { return binary(ir::Op::Mul, x[0], x[0]); }},
      {"multiply_add",
       {{"x"}, {"y"}, {"z"}},
       [](const Data& x) { return binary(ir::Op::Add, binary(ir::Op::Mul, x[0], x[1]), x[2]); }},
      {"hardswish", {{"x"}}, [](const Data& x) { return hardswish(x[0].value()); }},
      {"leaky_relu",
       {{"x"}, {"negative_slope", 0.01}},
       [](const Data& x) { return leaky_relu(x[0].value(), x[1].value()); }},
      {"clamp", {{"x"}, {"min", None{}}, {"max", None{}}}, clamped},
      {"pow", {{"x"}, {"y"}}, [](const Data& x) { return binary(ir::Op::Pow, x[0], x[1]); }},
      {"bitwise_not", {{"x"}}, [](const Data& x) { return ~x[0].value(); }},

      {"to", {{"x"}, {"dtype"}}, [](const Data& x) { return x[0].value().to(x[1].dtype()); }},
      {"float", {{"x"}}, floated},
      cast("double", DType::Float64),
      cast("half", DType::Float16),
      cast("bfloat16", DType::BFloat16),

      reduction("sum", sum),
      reduction("prod", prod),
      reduction("mean", mean),
      reduction("amax", amax),
      reduction("amin", amin),
      reduction("max", amax),
      reduction("min", amin),
      reduction("argmax", argmax),
      reduction("argmin", argmin),
      reduction("any", any),
      reduction("all", all),
      reduction("logsumexp", logsumexp),
      {"var",
       {{"x"}, {"dim", None{}}, {"correction", 1.0}, {"keepdim", false}},
       [](const Data& x) { return var(x[0].value(), dims_or_all(x[0].value(), x[1]), x[3].flag(), x[2].real()); },
       Family::Reduction},
      {"softmax", {{"x"}, {"dim"}}, [](const Data& x) { return softmax(x[0].value(), x[1].dim()); }},
      {"log_softmax", {{"x"}, {"dim"}}, [](const Data& x) { return log_softmax(x[0].value(), x[1].dim()); }},
      {"topk", {{"x"}, {"k"}, {"dim", int64_t{-1}}, {"largest", true}, {"sorted", true}}, top_k_of},

      {"reshape", {{"x"}, {"new_shape"}}, reshaped, Family::Reshaping},
      {"view", {{"x"}, {"new_shape"}}, viewed, Family::Reshaping},
      {"expand",
       {{"x"}, {"new_shape"}},
       [](const Data& x) { return expand(x[0].value(), x[1].sizes()); },
       Family::Reshaping},
      {"permute",
       {{"x"}, {"indices"}},
       [](const Data& x) { return permute(x[0].value(), x[1].dims()); },
       Family::Permutation},
      {"transpose",
       {{"x"}, {"dim0"}, {"dim1"}},
       [](const Data& x) { return transpose(x[0].value(), x[1].dim(), x[2].dim()); }},
      {"unsqueeze", {{"x"}, {"dim"}}, [](const Data& x) { return frontend::unsqueeze(x[0].value(), x[1].dim()); }},
      {"split", {{"x"}, {"sizes"}, first_dim}, pieces_of},
      {"chunk", {{"x"}, {"chunks"}, first_dim}, chunks_of},
      {"cat", {{"tensors"}, first_dim}, [](const Data& x) { return cat(x[0].values(), x[1].dim()); }},
      {"stack", {{"tensors"}, first_dim}, [](const Data& x) { return stack(x[0].values(), x[1].dim()); }},
      {"repeat_interleave",
       {{"x"}, {"repeats"}, {"dim"}},
       [](const Data& x) { return repeat_interleave(x[0].value(), x[1].size(), x[2].dim()); }},
      {"pad", {{"x"}, {"pad"}, {"mode", "constant"sv}, {"value", int64_t{0}}}, padded},
      {"arange", {{"count"}}, [](const Data& x) { return arange(x[0].size()); }},
      {"gather",
       {{"x"}, {"dim"}, {"index"}},
       [](const Data& x) { return gather(x[0].value(), x[1].dim(), x[2].value()); }},
      {"index_select",
       {{"x"}, {"dim"}, {"index"}},
       [](const Data& x) { return index_select(x[0].value(), x[1].dim(), x[2].value()); }},
      {"index_add",
       {{"x"}, {"dim"}, {"index"}, {"source"}},
       [](const Data& x) { return index_add(x[0].value(), x[1].dim(), x[2].value(), x[3].value()); }},
      {"index_copy",
       {{"x"}, {"dim"}, {"index"}, {"source"}},
       [](const Data& x) { return index_copy(x[0].value(), x[1].dim(), x[2].value(), x[3].value()); }},
  };
}

Function pointwise(const ir::Operation& operation) {
  std::vector<Parameter> parameters = {{"x"}, {"y"}, {"z"}};
  parameters.resize(operation.arity);
  return {operation.name, std::move(parameters),
          [op = operation.op](const Data& x) { return frontend::apply(op, Datum(Tuple(x)).values()); }};
}

}  // namespace

const std::vector<Function>& functions() {
  static const std::vector<Function> table = [] {
    std::vector<Function> all = composites();
    std::ranges::copy(random_functions(), std::back_inserter(all));
    for (const ir::Operation& operation : ir::operations()) {
      if (std::ranges::count(all, operation.name, &Function::name) == 0) all.push_back(pointwise(operation));
    }
    return all;
  }();
  return table;
}

// Built as the library loads: a child that was forked while another thread built it would wait for that thread forever.
[[maybe_unused]] const std::vector<Function>& kLoadedFunctions = functions();

const Function* function_named(std::string_view name) {
  const auto found = std::ranges::find(functions(), name, &Function::name);
  return found == functions().end() ? nullptr : &*found;
}

}  // namespace postlude::language
