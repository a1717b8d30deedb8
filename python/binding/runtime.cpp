#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>

#include "binding.hpp"
#include "compile/nvrtc.hpp"
#include "runtime/plans.hpp"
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

// A trace at one call's numbers.
struct SizedCall {
  std::shared_ptr<runtime::Plans> plans;
  Shape numbers;
  std::vector<Shape> result_shapes;
  mutable std::optional<ir::Signature> known_signature{};  // which most calls never need

  const ir::Signature& signature() const {
    if (!known_signature) known_signature = plans->signature_at(numbers);
    return *known_signature;
  }
  int operand_count() const { return plans->request().epilogue.operand_count; }
};

// `allocate` takes a size and gives an address.
SizedKernels compile(const SizedCall& sized, const runtime::Plans::Aliases& aliases, const nb::list& items,
                     KernelArgument stream, const nb::callable& allocate) {
  const std::vector<KernelArgument> arguments = arguments_of(items);
  const runtime::SampleCall call{arguments, ir::address_in(stream), [&](std::size_t bytes) {
                                   const nb::gil_scoped_acquire acquired;
                                   return ir::address_in(nb::cast<KernelArgument>(allocate(bytes)));
                                 }};
  const nb::gil_scoped_release released;
  const Device place = sized.plans->request().device;
  const runtime::CudaDevice* device =
      place.kind == Device::Kind::Cuda ? &runtime::CudaDevice::get(place.index) : nullptr;
  const int multiprocessors = device != nullptr ? device->multiprocessors(call.stream) : 0;
  return {sized.plans->compile(sized.numbers, aliases, multiprocessors, call), device, multiprocessors};
}

runtime::Planned plan_of(const Request& request, const transforms::Dump& dump = {}) {
  const sizes::GuardScope unused;
  return runtime::plan_request(request, dump);
}

// Runs nothing, and returns false, if the stream has another number of multiprocessors. Checking that here spares each
// warm call a second call from Python.
bool run_kernels(const SizedKernels& kernels, const nb::list& items, KernelArgument workspace, KernelArgument stream) {
  const std::vector<KernelArgument> arguments = arguments_of(items);
  const nb::gil_scoped_release released;
  if (kernels.device != nullptr && kernels.device->multiprocessors(ir::address_in(stream)) != kernels.multiprocessors)
    return false;
  kernels.run(arguments, ir::address_in(workspace), ir::address_in(stream));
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
      .def_prop_ro("example_shape", [](const Buffer& self) { return self.shape.examples(); })
      .def_static("number", &runtime::number_buffer);
  nb::class_<Request>(module, "Request")
      .def(
          "compile", [](const Request& self) { runtime::load(self); }, WithoutGil())
      .def("explain", &runtime::explain, WithoutGil())
      .def("dumps",
           [](const Request& self) {
             std::vector<std::pair<std::string, std::string>> dumps;
             plan_of(self, [&](std::string_view pass, const std::string& text) { dumps.emplace_back(pass, text); });
             return dumps;
           })
      .def("plan", [](const Request& self) { return plan_of(self).plan; })
      .def("launches", [](const Request& self) { return plan_of(self).plan.launches; });
}

// Python cannot say when an object dies, so a call is opened and closed by hand.
struct OpenCall {
  std::unique_ptr<runtime::SymbolicCall> call;
};

std::shared_ptr<runtime::Plans> finish(OpenCall& open, const ir::Graph& graph, const std::vector<Buffer>& inputs,
                                       const std::vector<Buffer>& outputs, std::optional<int> gpu,
                                       const Options& options, const codegen::Switches& switches, int operand_count,
                                       const std::string& accumulator_name) {
  const Request request{graph,    {inputs, length(inputs)},         gpu ? Device::cuda(*gpu) : Device{}, options,
                        switches, {operand_count, accumulator_name}};
  return std::make_shared<runtime::Plans>(open.call->finish(request, outputs));
}

std::optional<SizedCall> sized_call(const std::shared_ptr<runtime::Plans>& plans, Shape numbers) {
  std::optional<std::vector<TensorSpec>> results = plans->results_at(numbers);
  if (!results) return std::nullopt;
  SizedCall sized{plans, std::move(numbers), {}};
  for (TensorSpec& result : *results) sized.result_shapes.push_back(std::move(result.shape));
  return sized;
}

void bind_plans(nb::module_& module) {
  module.def("likely_to_vary", &runtime::likely_to_vary).def("all_extents", &runtime::all_extents);
  nb::class_<OpenCall>(module, "SymbolicCall")
      .def("__init__",
           [](OpenCall* self, const std::vector<Buffer>& inputs, const runtime::Positions& varying) {
             new (self) OpenCall{std::make_unique<runtime::SymbolicCall>(inputs, varying)};
           })
      .def_prop_ro("inputs", [](const OpenCall& self) { return std::vector(self.call->inputs()); })
      .def("finish", &finish, "graph"_a, "inputs"_a, "outputs"_a, "gpu"_a.none(), "options"_a, "switches"_a,
           "operand_count"_a, "accumulator_name"_a)
      .def("close", [](OpenCall& self) { self.call.reset(); });
  nb::class_<runtime::Plans>(module, "Plans")
      .def_prop_ro("graph", [](const runtime::Plans& self) { return ir::Graph(self.request().graph); })
      .def("at", &sized_call)
      .def("differences", [](const runtime::Plans& self, const Shape& numbers) {
        runtime::Positions varying;
        self.note_differences(numbers, varying);
        return varying;
      });
  nb::class_<SizedCall>(module, "SizedCall")
      .def_ro("result_shapes", &SizedCall::result_shapes)
      .def_prop_ro("buffers", [](const SizedCall& self) { return std::vector(self.signature().buffers); })
      .def_prop_ro("graph",
                   [](const SizedCall& self) {
                     return self.plans->request().graph.with_sizes(sizes::Substitution::with_constants(self.numbers));
                   })
      .def("find_aliases",
           [](const SizedCall& self, const nb::list& arguments) {
             return runtime::find_aliases(self.signature(), arguments_of(arguments), self.operand_count());
           })
      .def("find_overlaps",
           [](const SizedCall& self, const nb::list& arguments, const std::set<ir::BufferId>& written) {
             return runtime::find_overlaps(self.signature(), arguments_of(arguments), written);
           })
      .def("request",
           [](const SizedCall& self, const runtime::Plans::Aliases& aliases) {
             Request request = self.plans->request_at(self.numbers);
             request.signature.aliases = aliases;
             return request;
           })
      .def("request_in_place",
           [](const SizedCall& self, const runtime::Plans::Aliases& aliases) {
             Request request = self.plans->request_at(self.numbers);
             request.signature.aliases = aliases;
             for (const auto& [input, result] : aliases)
               request.signature.buffers.at(result) = request.signature.buffers.at(input);
             return request;
           })
      .def("compile", &compile);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_settings(module);
  nb::class_<codegen::Launch>(module, "Launch")
      .def_ro("description", &codegen::Launch::description)
      .def_ro("source", &codegen::Launch::source)
      .def_prop_ro("blocks", [](const codegen::Launch& self) { return self.blocks.example(); })
      .def_prop_ro("local_bytes", [](const codegen::Launch& self) { return self.local_bytes.example(); })
      .def_ro("schedules", &codegen::Launch::schedules);
  nb::class_<codegen::Plan>(module, "Plan")
      .def_prop_ro("kernels", [](const codegen::Plan& self) { return self.launches.size(); })
      .def_ro("splits", &codegen::Plan::splits)
      .def_prop_ro("indexed_writes", [](const codegen::Plan& self) { return self.partly_written.size(); })
      .def_prop_ro("workspace_bytes", [](const codegen::Plan& self) { return self.workspace_bytes.example(); })
      .def_prop_ro("product_elements", [](const codegen::Plan& self) { return self.product_elements.example(); });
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
      .def_ro("partly_written", &SizedKernels::partly_written)
      .def("run", &run_kernels);
  bind_request(module);
  bind_plans(module);
  module.def("has_fast_float64", [](int gpu) { return runtime::CudaDevice::get(gpu).gpu().has_fast_float64; });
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
