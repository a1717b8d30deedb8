#include "binding.hpp"
#include "compile/nvrtc.hpp"
#include "runtime/compilation.hpp"
#include "runtime/views.hpp"
#include "support/warnings.hpp"

namespace postlude::binding {
namespace {

using namespace nb::literals;
using ir::Buffer;
using ir::KernelArgument;
using runtime::Request;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Addresses and integers come as ints, and floats as themselves.
std::vector<KernelArgument> arguments_of(const nb::list& items) {
  std::vector<KernelArgument> arguments;
  arguments.reserve(items.size());
  for (const nb::handle item : items) {
    arguments.push_back(PyFloat_Check(item.ptr()) ? ir::Scalar::of_real(PyFloat_AsDouble(item.ptr())).bits
                                                  : PyLong_AsUnsignedLongLongMask(item.ptr()));
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return arguments;
}

// Kernels, with the part of a GPU that they were planned for.
struct SizedKernels : runtime::Compiled {
  const runtime::CudaDevice* device = nullptr;
  int multiprocessors = 0;
};

// `allocate` takes a size and gives an address.
SizedKernels compile(Request request, const nb::list& items, KernelArgument stream,
                     const std::optional<nb::callable>& allocate) {
  const std::vector<KernelArgument> arguments = arguments_of(items);
  runtime::SampleCall call{arguments, ir::address_in(stream)};
  if (allocate) {
    call.allocate = [&](std::size_t bytes) {
      const nb::gil_scoped_acquire acquired;
      return ir::address_in(nb::cast<KernelArgument>((*allocate)(bytes)));
    };
  }
  const nb::gil_scoped_release released;
  if (request.device.kind != Device::Kind::Cuda) return {runtime::compile(request, call)};
  const runtime::CudaDevice& device = runtime::CudaDevice::get(request.device.index);
  request.multiprocessors = device.multiprocessors(call.stream);
  return {runtime::compile(request, call), &device, request.multiprocessors};
}

// Runs nothing, and returns false, if the stream has another number of multiprocessors. Checking that here spares each
// warm call a second call from Python.
bool run_kernels(const SizedKernels& kernels, const nb::list& items, KernelArgument workspace, KernelArgument stream) {
  const std::vector<KernelArgument> arguments = arguments_of(items);
  const nb::gil_scoped_release released;
  if (kernels.device != nullptr && kernels.device->multiprocessors(ir::address_in(stream)) != kernels.multiprocessors)
    return false;
  kernels.executable->run(arguments, ir::address_in(workspace), ir::address_in(stream));
  return true;
}

void bind_settings(nb::module_& module) {
  nb::enum_<Target>(module, "Target")
      .value("auto", Target::Auto)
      .value("cpu", Target::Cpu)
      .value("sm80", Target::Sm80)
      .value("sm90", Target::Sm90)
      .value("reference", Target::Reference);
  nb::class_<Options>(module, "Options")
      .def(nb::init<Target, bool, bool, bool, bool>(), "target"_a, "strict"_a, "tune"_a, "precise"_a, "tf32"_a);
  nb::class_<codegen::Switches>(module, "Switches")
      .def(nb::init<bool, std::vector<std::string>, int, std::string>(), "general"_a = false,
           "disabled_intrinsics"_a = std::vector<std::string>{}, "architecture"_a = 0, "schedule"_a = "");
}

void bind_request(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def("__init__",
           [](Buffer* self, std::string name, KernelArgument address, DType dtype, Shape shape, Shape strides) {
             new (self) Buffer(runtime::buffer_of(
                 std::move(name), {ir::address_in(address), dtype, std::move(shape), std::move(strides)}));
           })
      .def_ro("name", &Buffer::name)
      .def_ro("shape", &Buffer::shape)
      .def_ro("strides", &Buffer::strides)
      .def_static("number", &runtime::number_buffer);
  nb::class_<Request>(module, "Request")
      .def(
          "__init__",
          [](Request* self, const ir::Graph& graph, const std::vector<Buffer>& inputs,
             const std::vector<Buffer>& outputs, std::optional<int> gpu, const Options& options,
             const codegen::Switches& switches, int operand_count, const std::string& accumulator_name) {
            Request request{graph,    {inputs, length(inputs)},         gpu ? Device::cuda(*gpu) : Device{}, options,
                            switches, {operand_count, accumulator_name}};
            runtime::add_results(request.signature, graph, outputs);
            new (self) Request(std::move(request));
          },
          "graph"_a, "inputs"_a, "outputs"_a, "gpu"_a.none(), "options"_a, "switches"_a, "operand_count"_a,
          "accumulator_name"_a)
      .def("find_aliases",
           [](const Request& self, const nb::list& arguments) {
             return runtime::find_aliases(self.signature, arguments_of(arguments), self.epilogue.operand_count);
           })
      .def("find_overlaps",
           [](const Request& self, const nb::list& arguments, ir::BufferId input) {
             return runtime::find_overlaps(self.signature, arguments_of(arguments), input);
           })
      .def("with_aliases",
           [](Request self, const std::vector<std::pair<int, int>>& aliases) {
             self.signature.aliases = aliases;
             return self;
           })
      .def("compile", &compile, "arguments"_a, "stream"_a, "allocate"_a = nb::none())
      .def("explain", &runtime::explain, WithoutGil())
      .def("dumps",
           [](const Request& self) {
             std::vector<std::pair<std::string, std::string>> dumps;
             runtime::plan_request(
                 self, [&](std::string_view pass, const std::string& text) { dumps.emplace_back(pass, text); });
             return dumps;
           })
      .def("plan", [](const Request& self) { return runtime::plan_request(self).plan; })
      .def("launches", [](const Request& self) { return runtime::plan_request(self).plan.launches; });
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_settings(module);
  nb::class_<codegen::Launch>(module, "Launch")
      .def_ro("description", &codegen::Launch::description)
      .def_ro("source", &codegen::Launch::source)
      .def_ro("blocks", &codegen::Launch::blocks)
      .def_ro("local_bytes", &codegen::Launch::local_bytes)
      .def_ro("schedules", &codegen::Launch::schedules);
  nb::class_<codegen::Plan>(module, "Plan")
      .def_prop_ro("kernels", [](const codegen::Plan& self) { return self.launches.size(); })
      .def_ro("splits", &codegen::Plan::splits)
      .def_ro("product_elements", &codegen::Plan::product_elements);
  nb::class_<Report::Copy>(module, "ReportedCopy")
      .def_ro("tensor", &Report::Copy::tensor)
      .def_ro("intrinsic", &Report::Copy::intrinsic)
      .def_ro("box", &Report::Copy::box);
  nb::class_<Report>(module, "Report")
      .def_ro("kernels", &Report::kernels)
      .def_ro("workspace_bytes", &Report::workspace_bytes)
      .def_ro("loads", &Report::loads)
      .def_ro("copies", &Report::copies)
      .def_ro("key", &Report::key)
      .def_ro("source", &Report::source)
      .def_ro("dot", &Report::dot)
      .def_ro("text", &Report::text);
  nb::class_<SizedKernels>(module, "Compiled")
      .def_ro("workspace_bytes", &SizedKernels::workspace_bytes)
      .def_ro("provisional", &SizedKernels::provisional)
      .def("run", &run_kernels);
  bind_request(module);
  module.def("multiprocessors", [](int gpu, KernelArgument stream) {
    return runtime::CudaDevice::get(gpu).multiprocessors(ir::address_in(stream));
  });
  module.def("stats", [] {
    return std::map<std::string, int64_t>{{"compiles", stats().compiles}, {"disk_hits", stats().disk_hits}};
  });
  module.def("take_warnings", &take_warnings);
  module.def("set_nvrtc_folders", &compile::set_nvrtc_folders);
  module.def(
      "ptxas_log",
      [](const std::string& source, int architecture) {
        return compile::compile_cuda(source, {architecture, runtime::cuda_driver_version()}).log;
      },
      WithoutGil());
}

}  // namespace postlude::binding
