#include "binding.hpp"
#include "frontend/language/script.hpp"
#include "ir/operation.hpp"
#include "ir/signature.hpp"

namespace postlude::binding {
namespace {

using language::Datum;
using language::Script;
using Examples = std::map<std::string, std::pair<DType, Shape>>;

// A string stays a view of the Python object, which the caller holds.
Datum datum_of(nb::handle object) {
  if (object.is_none()) return language::None{};
  if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
  if (nb::isinstance<nb::int_>(object)) return nb::cast<int64_t>(object);
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string_view>(object);
  if (!nb::isinstance<nb::tuple>(object)) return nb::cast<Value>(object);
  language::Data items;
  for (const nb::handle item : object) items.push_back(datum_of(item));
  return language::Tuple(std::move(items));
}

// `limit_integers` is called if integer arguments can be passed at run time only below some magnitude, with that
// magnitude.
nb::object evaluate(const Script& script, const std::optional<Value>& accumulator, const nb::dict& given,
                    const std::optional<Examples>& examples, const std::optional<nb::callable>& limit_integers) {
  std::vector<std::optional<Datum>> arguments(script.arguments.size());
  for (const auto& [index, object] : given) arguments.at(nb::cast<int>(index)) = datum_of(object);
  language::Declarations declarations;
  for (const auto& [name, spec] : examples.value_or(Examples{})) declarations[name] = {spec.first, spec.second};
  const auto [values, is_tuple, integers_fit] =
      language::evaluate(script, accumulator, arguments, examples ? &declarations : nullptr);
  if (limit_integers && integers_fit != language::IntegersFit::Always)
    (*limit_integers)(integers_fit == language::IntegersFit::IfArgumentsAreSmall ? language::kSmallInteger : 0);
  return is_tuple ? nb::tuple(nb::cast(values)) : nb::cast(values[0]);
}

// The table's exact values, in place over `count` doubles.
void evaluate_reals(std::string_view name, const std::vector<ir::KernelArgument>& addresses, int64_t count) {
  const ir::Operation& operation = ir::info(ir::op_named(name).value());
  const auto operand = [&](int index) {
    return reinterpret_cast<double*>(ir::address_in(addresses.at(std::min(index, operation.arity - 1))));
  };
  double* const x = operand(0);
  const double* const y = operand(1);
  const double* const z = operand(2);
  for (int64_t i = 0; i < count; ++i) x[i] = operation.real(x[i], y[i], z[i]);
}

}  // namespace

void bind_language(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Script>(module, "Script")
      .def("__init__",
           [](Script* self, const nb::bytes& text, const std::string& file, int first_line, bool is_epilogue) {
             new (self) Script(language::parse({{text.c_str(), text.size()}, file, first_line},
                                               is_epilogue ? language::Form::Epilogue : language::Form::Function));
           })
      .def_ro("name", &Script::name)
      .def_prop_ro("argument_names", &Script::argument_names)
      .def("has_default", &Script::has_default)
      .def("result_name", &Script::result_name)
      .def("evaluate", &evaluate, "accumulator"_a.none(), "arguments"_a, "examples"_a.none(),
           "limit_integers"_a = nb::none());
  module.def("language_functions", [] {
    std::map<std::string_view, std::vector<std::string_view>> parameters;
    for (const language::Function& function : language::functions()) {
      for (const auto& parameter : function.parameters) parameters[function.name].push_back(parameter.name);
    }
    return parameters;
  });
  module.def("evaluate_reals", &evaluate_reals, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace postlude::binding
