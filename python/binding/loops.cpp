#include "postlude/loops.hpp"

#include <nanobind/stl/function.h>

#include "binding.hpp"
#include "ir/signature.hpp"
#include "loops/nodes.hpp"

namespace postlude::binding {
namespace {

using namespace nb::literals;
using namespace loops;

Number constant_of(const Expression& expression) {
  const std::optional<Number> constant = expression.constant();
  if (!constant) throw ArgumentError(expression.str() + " is not a constant");
  return *constant;
}

bool writes(const Statement& statement, const std::string& buffer) {
  if (statement->kind == StatementKind::Store) return statement->name == buffer;
  if (statement->copy) return statement->copy->destination.buffer == buffer;
  return std::ranges::any_of(statement->body, [&](const Statement& inner) { return writes(inner, buffer); });
}

struct HostArray {
  TensorView view;
};

void run(const Program& program,
         const std::map<std::string, std::variant<HostArray, int64_t, double, Function>>& arguments) {
  std::map<std::string, std::variant<TensorView, int64_t, double, Function>> bound;
  for (const auto& [name, argument] : arguments) {
    std::visit(
        [&, &slot = bound[name]]<class T>(const T& given) {
          if constexpr (std::is_same_v<T, HostArray>) {
            slot = given.view;
          } else {
            slot = given;
          }
        },
        argument);
  }
  program.run(bound);
}

template <class Owner>
auto as_tuple(std::vector<Expression> Owner::*member) {
  return [member](const Owner& owner) { return nb::tuple(nb::cast(owner.*member, nb::rv_policy::copy)); };
}

}  // namespace

void bind_loops(nb::module_& module) {
  nb::class_<Expression>(
      module, "Expression",
      "A number of a descriptor, in terms of outer variables. int() and float() read a constant one.")
      .def("__str__", &Expression::str)
      .def("__repr__", &Expression::str)
      .def("__int__", [](const Expression& self) { return nb::int_(nb::cast(constant_of(self))); })
      .def("__float__", [](const Expression& self) { return nb::float_(nb::cast(constant_of(self))); });
  nb::class_<Statement>(module, "Statement", "Something to put in a copy's place.").def("__str__", &Statement::str);
  nb::class_<Region>(module, "Region", "One side of a copy.")
      .def_ro("buffer", &Region::buffer)
      .def_prop_ro("dtype", [](const Region& self) { return ir::info(self.dtype).short_name; })
      .def_ro("offset", &Region::offset)
      .def_prop_ro("shape", as_tuple(&Region::shape))
      .def_prop_ro("strides", as_tuple(&Region::strides));
  nb::class_<Copy>(module, "Copy", "A strided, padded and possibly converting copy.")
      .def_ro("source", &Copy::source)
      .def_ro("destination", &Copy::destination)
      .def_prop_ro("pad_before", as_tuple(&Copy::pad_before))
      .def_prop_ro("pad_after", as_tuple(&Copy::pad_after))
      .def_ro("pad_value", &Copy::pad_value)
      .def("__repr__", [](const Copy& self) { return intrinsic(self).str(); });
  nb::class_<HostArray>(module, "HostArray")
      .def("__init__", [](HostArray* self, ir::KernelArgument address, DType dtype, int64_t size) {
        new (self) HostArray{{ir::address_in(address), dtype, {size}}};
      });
  nb::class_<Program>(module, "LoopProgram")
      .def("__str__", &Program::str)
      .def("run", &run)
      .def("writes", [](const Program& self, const std::string& buffer) { return writes(self->body, buffer); });
  nb::class_<Injection>(module, "Injection")
      .def_ro("program", &Injection::program)
      .def_ro("copies", &Injection::copies)
      .def_ro("declined", &Injection::declined);
  module.def("parse_loops", &parse)
      .def("parse_statement", &statement)
      .def("intrinsic", &intrinsic)
      .def("inject_copies", &inject_copies);
}

}  // namespace postlude::binding
