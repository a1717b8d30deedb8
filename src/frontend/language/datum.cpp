#include "frontend/language/datum.hpp"

#include <array>

#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/lexer.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

[[noreturn]] void refuse(const Datum& found, std::string_view wanted) {
  throw UnsupportedError(text_of("expected ", wanted, ", not ", found.kind()));
}

int narrowed(int64_t dim) {
  if (dim < -ir::kMaxRank - 1 || dim > ir::kMaxRank)
    throw ArgumentError(text_of("dimension ", dim, " is out of range"));
  return static_cast<int>(dim);
}

}  // namespace

Tuple::Tuple(Data items) : items_(std::make_shared<const Data>(std::move(items))) {
  for (const Datum& item : *items_) {
    if (item.is<Tuple>()) depth_ = std::max(depth_, item.get<Tuple>()->depth_ + 1);
  }
  if (depth_ > kMaxNesting) throw UnsupportedError(text_of("this is past the limit of nesting ", kMaxNesting));
}

std::string Datum::kind() const {
  if (is<Value>() && frontend::Trace::is_weak(*get<Value>())) return "a number that is known only at run time";
  if (is<std::string_view>()) return text_of("the string '", *get<std::string_view>(), "'");
  constexpr std::array kKinds = {"None",     "an ellipsis", "a bool",   "an integer", "a float",
                                 "a string", "a dtype",     "a tensor", "a tuple",    "a slice"};
  return kKinds.at(index());
}

Value Datum::value() const {
  if (is<Value>()) return *get<Value>();
  if (is<bool>()) return *get<bool>();
  if (is<int64_t>()) return *get<int64_t>();
  if (is<double>()) return *get<double>();
  refuse(*this, "a tensor or a number");
}

std::vector<Value> Datum::values() const {
  std::vector<Value> values;
  for (const Datum& item : items()) values.push_back(item.value());
  return values;
}

int64_t Datum::integer() const {
  if (!is<int64_t>()) refuse(*this, "a constant integer");
  return *get<int64_t>();
}

Shape Datum::integers() const {
  if (!is<Tuple>()) return {integer()};
  Shape integers;
  for (const Datum& item : items()) integers.push_back(item.integer());
  return integers;
}

int Datum::dim() const { return narrowed(integer()); }

Dims Datum::dims() const {
  Dims dims;
  for (const int64_t dim : integers()) dims.push_back(narrowed(dim));
  return dims;
}

double Datum::real() const {
  if (is<double>()) return *get<double>();
  if (is<bool>()) return flag() ? 1 : 0;
  if (!is<int64_t>()) refuse(*this, "a constant number");
  return static_cast<double>(integer());
}

bool Datum::flag() const {
  if (!is<bool>()) refuse(*this, "True or False");
  return *get<bool>();
}

DType Datum::dtype() const {
  if (is<DType>()) return *get<DType>();
  const std::optional<DType> named = is<std::string_view>() ? ir::dtype_named(*get<std::string_view>()) : std::nullopt;
  if (!named) refuse(*this, "a dtype, such as 'float16'");
  return *named;
}

const Data& Datum::items() const {
  if (!is<Tuple>()) refuse(*this, "a tuple");
  return get<Tuple>()->items();
}

}  // namespace postlude::language
