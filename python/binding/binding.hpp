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
#include "sizes/guards.hpp"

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

/// Takes an integer, or a `Size` of postlude._trace.sizes.
std::optional<Size> size_from_python(nb::handle source) noexcept;
/// Gives an int for a constant.
nb::object size_to_python(const Size& size);

void bind_sizes(nb::module_& module);
void bind_foreign_sizes(nb::module_& module);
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

template <>
struct nanobind::detail::type_caster<postlude::Size> {
  NB_TYPE_CASTER(postlude::Size, const_name("int"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const std::optional<postlude::Size> size = postlude::binding::size_from_python(source);
    value = size.value_or(0);
    return size.has_value();
  }

  static handle from_cpp(const postlude::Size& size, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept try {
    return postlude::binding::size_to_python(size).release();
  } catch (python_error& error) {
    error.restore();
    return {};
  }
};

template <>
struct nanobind::detail::type_caster<postlude::Sizes> : list_caster<postlude::Sizes, postlude::Size> {};
