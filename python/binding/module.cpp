#include "binding.hpp"
#include "ir/fault.hpp"
#include "postlude/error.hpp"

NB_MODULE(_core, module) {
  using namespace postlude;
  namespace nb = nanobind;
  // Traced values are often alive in a traceback when the interpreter exits.
  nb::set_leak_warnings(false);
  const nb::exception<Error> error(module, "Error");
  const nb::exception<UnsupportedError> unsupported(module, "UnsupportedError", error);
  const nb::exception<ArgumentError> argument(module, "ArgumentError", error);
  const nb::exception<TargetError> target(module, "TargetError", error);
  // PyTorch and NumPy raise these built-in errors for the same faults, so a handler written for them still works.
  const nb::exception<ir::DataError> data(
      module, "DataError", nb::make_tuple(argument, nb::handle(PyExc_RuntimeError), nb::handle(PyExc_ValueError)));
  const nb::exception<ir::BadIndexError> index(module, "BadIndexError",
                                               nb::make_tuple(data, nb::handle(PyExc_IndexError)));
  // Ctrl-C reaches the compiler too, and it is the interrupt that the caller should get, not the compiler's failure.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TargetError&) {
      if (PyErr_CheckSignals() == 0) throw;
    }
  });
  binding::bind_graphs(module);
  binding::bind_gradients(module);
  binding::bind_sharding(module);
  binding::bind_runtime(module);
  binding::bind_exporting(module);
  binding::bind_sizes(module);
  binding::bind_foreign_sizes(module);
  binding::bind_tracing(module);
  binding::bind_language(module);
  binding::bind_command(module);
  binding::bind_loops(module);
}
