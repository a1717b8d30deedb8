// Sizes that vary, as a traced function sees them. The class that it sees is written in Python, around a `Formula`.

#include "binding.hpp"
#include "sizes/arithmetic.hpp"
#include "sizes/evaluator.hpp"

namespace postlude::binding {
namespace {

using namespace nb::literals;
using sizes::GuardScope;

struct Formula {
  Size size;
  GuardScope::Token token;
};

nb::handle size_class;

// A `place` says that the function's own code is asking.
template <class Decide>
auto decided_at(const std::string& place, bool varies, Decide decide) {
  std::optional<sizes::Branch> branch;
  if (varies && !place.empty()) branch.emplace(place);
  return decide();
}

}  // namespace

std::optional<Size> size_from_python(nb::handle source) noexcept {
  if (PyLong_Check(source.ptr()) == 0) {
    const nb::object held = nb::getattr(source, "_formula", nb::none());
    if (const Formula* formula = nullptr; nb::try_cast(held, formula) && formula != nullptr)
      return GuardScope::admits(formula->token) ? formula->size : formula->size.example();
  }
  int64_t number = 0;
  return PyFloat_Check(source.ptr()) == 0 && nb::try_cast(source, number) ? std::optional(number) : std::nullopt;
}

nb::object size_to_python(const Size& size) {
  if (size.is_constant()) return nb::int_(size.example());
  return size_class(Formula{size, GuardScope::current().token()});
}

void bind_sizes(nb::module_& module) {
  nb::class_<Formula>(module, "Formula")
      .def_prop_ro("example", [](const Formula& self) { return self.size.example(); })
      .def_prop_ro("is_live", [](const Formula& self) { return GuardScope::admits(self.token); });
  module.def("set_size_class", [](nb::handle kind) { size_class = kind.inc_ref(); });
  module.def("size_sum", [](const Size& x, const Size& y) { return x + y; });
  module.def("size_product", [](const Size& x, const Size& y) { return x * y; });
  module.def("size_quotient", [](const Size& x, const Size& y) { return floor_div(x, y); });
  module.def("size_min", [](const Size& x, const Size& y) { return min(x, y); });
  module.def("size_max", [](const Size& x, const Size& y) { return max(x, y); });
  module.def("size_is_less", [](const Size& x, const Size& y, const std::string& place) {
    return decided_at(place, !(x - y).is_constant(), [&] { return x < y; });
  });
  module.def("size_equals", [](const Size& x, const Size& y, const std::string& place) {
    return decided_at(place, !(x - y).is_constant(), [&] { return x == y; });
  });
  module.def("size_value", [](const Size& x, const std::string& place) {
    return decided_at(place, !x.is_constant(), [&] { return x.value(); });
  });
  nb::class_<sizes::Evaluator>(module, "SizeGuards")
      .def("hold", [](const sizes::Evaluator& self, const Shape& numbers) { return self.run(numbers).has_value(); });
}

}  // namespace postlude::binding
