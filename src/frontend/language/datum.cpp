#include "frontend/language/datum.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/language/tensor.hpp"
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

struct Tuple::Shared {
  Data items;
  bool is_list;
  bool is_stale = false;
};

Tuple::Tuple(Data items, bool is_list) : shared_(std::make_shared<Shared>(Shared{std::move(items), is_list})) {
  for (const Datum& item : shared_->items) {
    if (item.is<Tuple>()) depth_ = std::max(depth_, item.get<Tuple>()->depth_ + 1);
  }
  if (depth_ > kMaxNesting) throw UnsupportedError(text_of("this is past the limit of nesting ", kMaxNesting));
}

const Data& Tuple::items() const {
  if (shared_->is_stale)
    throw UnsupportedError("this list was extended in place under another name; write x = x + y instead of x += y");
  return shared_->items;
}

bool Tuple::is_list() const { return shared_->is_list; }

void Tuple::extend() const { shared_->is_stale = shared_->is_list; }

bool Datum::is_run_time_number() const { return is<Value>() && frontend::Trace::is_weak(*get<Value>()); }

std::string Datum::kind() const {
  if (is_run_time_number()) return "a number that is known only at run time";
  if (is<std::string_view>()) return text_of("the string '", *get<std::string_view>(), "'");
  constexpr std::array kKinds = {"None",     "an ellipsis", "a bool",   "an integer", "a float",
                                 "a string", "a dtype",     "a tensor", "a tuple",    "a slice"};
  return kKinds.at(index());
}

Value Datum::value() const {
  if (tensor) return tensor->read();
  if (is<Value>()) return *get<Value>();
  if (is<bool>()) return *get<bool>();
  if (is<Size>()) return *get<Size>();
  if (is<double>()) return *get<double>();
  refuse(*this, "a tensor or a number");
}

std::vector<Value> Datum::values() const {
  std::vector<Value> values;
  for (const Datum& item : items()) values.push_back(item.value());
  return values;
}

int64_t Datum::integer() const {
  if (size().is_constant()) return size().value();
  const sizes::Branch branch = branch_of_text();
  return size().value();
}

Size Datum::size() const {
  if (!is<Size>()) refuse(*this, "a constant integer");
  return *get<Size>();
}

Sizes Datum::sizes() const {
  if (!is<Tuple>()) return {size()};
  Sizes sizes;
  for (const Datum& item : items()) sizes.push_back(item.size());
  return sizes;
}

int Datum::dim() const { return narrowed(integer()); }

Dims Datum::dims() const {
  Dims dims;
  for (const Size& dim : sizes()) dims.push_back(Datum(dim).dim());
  return dims;
}

double Datum::real() const {
  if (is<double>()) return *get<double>();
  if (is<bool>()) return flag() ? 1 : 0;
  if (!is<Size>()) refuse(*this, "a constant number");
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
