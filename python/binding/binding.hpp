#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ir/dtype.hpp"

/// A dtype crosses into Python as the name that PyTorch and NumPy share.
template <>
struct nanobind::detail::type_caster<postlude::DType> {
  NB_TYPE_CASTER(postlude::DType, const_name("str"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const auto found = isinstance<str>(source) ? postlude::ir::dtype_named(borrow<str>(source).c_str()) : std::nullopt;
    value = found.value_or(postlude::DType{});
    return found.has_value();
  }

  static handle from_cpp(postlude::DType dtype, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    const std::string_view name = postlude::ir::name_of(dtype);
    return PyUnicode_FromStringAndSize(name.data(), static_cast<Py_ssize_t>(name.size()));
  }
};

namespace postlude::binding {

namespace nb = nanobind;

void bind_tracing(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_language(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_sharding(nb::module_& module);
void bind_exporting(nb::module_& module);
void bind_command(nb::module_& module);
void bind_loops(nb::module_& module);

}  // namespace postlude::binding
