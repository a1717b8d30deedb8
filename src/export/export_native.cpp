#include "export/chunking.hpp"
#include "export/formats.hpp"
#include "export/interfaces.hpp"
#include "export/native/emit.hpp"
#include "runtime/tuning.hpp"

namespace postlude::exporting {
namespace {

using namespace native;

constexpr int64_t kTallestChunk = 1 << 18;
constexpr int64_t kMostRows = int64_t{1} << 40;

// Chunks up to each height share the schedule that suits it, so that an export has few kernels to build.
constexpr std::array<int64_t, 5> kSizeClasses = {64, 128, 512, 2048, 8192};

// The least shared memory of any GPU from Ampere on.
constexpr int kPortableArchitecture = 86;

// Every height up to a unit has a plan, then its multiples, and then powers of two. So each chunk but the last leaves
// the next one aligned. A unit is enough rows that reading b once more costs little.
int64_t next_height(int64_t rows, bool on_gpu) {
  constexpr int64_t kMultiples = 32;
  const int64_t unit = on_gpu ? 512 : 128;
  return rows < unit ? rows + 1 : rows < kMultiples * unit ? rows + unit : 2 * rows;
}

bool strides_grow(const Scalable& scalable) {
  return std::ranges::any_of(scalable.parameters, [](const Parameter& parameter) {
    return std::ranges::any_of(parameter.strides, [](Linear stride) { return stride.slope != 0; });
  });
}

// Nothing here works a number out for itself: each entry is what the planner makes of a request of that very size.
class Planner {
 public:
  Planner(const Scalable& scalable, const Chunking& chunking, Kernels& kernels)
      : chunking_(chunking), kernels_(kernels), strides_grow_(strides_grow(scalable)) {}

  std::vector<Entry> plan_pass(int pass) {
    std::vector<Entry> entries;
    int64_t rows = 1;
    for (const int64_t top : kSizeClasses) {
      // One CPU kernel serves every blocking.
      const std::string schedule = kernels_.on_gpu() ? best_schedule(pass, top) : "";
      for (; rows <= (top == kSizeClasses.back() ? kTallestChunk : top); rows = next_height(rows, kernels_.on_gpu()))
        entries.push_back(plan_step(pass, rows, schedule));
    }
    return entries;
  }

  Entry plan_step(int pass, int64_t rows, const std::string& schedule) {
    const auto list = [&](int64_t all_rows) {
      Step step = chunking_.step(pass, rows, all_rows);
      step.request.switches.schedule = schedule;
      return list_launches(runtime::plan_request(step.request).plan, step.bindings, kernels_);
    };
    const Listing first = list(kSampleRows[0]);
    return entry_of(rows, first, strides_grow_ ? list(kSampleRows[1]) : first);
  }

 private:
  std::string best_schedule(int pass, int64_t rows) const {
    const runtime::Planned planned = runtime::plan_request(chunking_.step(pass, rows, kSampleRows[0]).request);
    for (const codegen::Launch& launch : planned.plan.launches) {
      if (!launch.schedules.empty()) return launch.schedules.front();
    }
    return {};
  }

  const Chunking& chunking_;
  Kernels& kernels_;
  bool strides_grow_;
};

Program plan_example(const runtime::Request& request) {
  const runtime::Planned planned = runtime::plan_request(runtime::as_last_tuned(request));
  Program program{Kernels(planned.architecture == 0  ? Machine::Cpu
                          : planned.target == "sm90" ? Machine::Sm90
                                                     : Machine::Sm80)};
  std::vector<Binding> bindings;
  bindings.reserve(request.signature.buffers.size());
  for (ir::BufferId id = 0; id < length(request.signature.buffers); ++id)
    bindings.push_back({Binding::Kind::Parameter, id});
  const Listing listing = list_launches(planned.plan, bindings, program.kernels);
  program.example = entry_of(rows_of(request.signature), listing, listing);
  return program;
}

std::vector<std::byte> bytes_of_constant(const ir::Buffer& buffer, const std::byte* data) {
  int64_t last = 0;
  for (int dim = 0; dim < length(buffer.shape); ++dim) last += (buffer.shape[dim] - 1) * buffer.strides[dim];
  if (contains(buffer.shape, 0)) return {std::byte{}};  // C++ has no empty array
  return {data, data + (last + 1) * ir::bytes_of(buffer.dtype)};
}

}  // namespace

Files export_native(detail::Exportable exportable, const std::string& name) {
  runtime::Request& request = exportable.request;
  if (request.options.target == Target::Sm80 && request.device.kind == Device::Kind::Cpu &&
      request.switches.architecture == 0)
    request.switches.architecture = kPortableArchitecture;

  Program program = plan_example(request);
  for (const auto& [id, data] : exportable.constants)
    program.constants[id] = bytes_of_constant(request.signature.buffers[id], data);
  const auto files = [&](const Interface& interface, std::string warning) -> Files {
    return {emit_source(interface, program), header_text(interface, build_command(program.kernels.machine())),
            std::move(warning)};
  };
  try {
    const Scalable scalable = make_scalable(exportable);
    const Chunking chunking(scalable);
    Planner planner(scalable, chunking, program.kernels);
    for (int pass = 0; pass < chunking.pass_count(); ++pass) program.passes.push_back(planner.plan_pass(pass));
    if (chunking.needs_finish()) program.finish = planner.plan_step(chunking.pass_count(), 1, {});
    program.totals_bytes = chunking.totals_bytes();
    return files(scalable_interface(exportable, name, scalable, kMostRows), {});
  } catch (const FixedRows& fixed) {
    return files(fixed_interface(exportable, name), fixed.reason);
  }
}

}  // namespace postlude::exporting
