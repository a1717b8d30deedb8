#include "export/formats.hpp"
#include "export/interfaces.hpp"
#include "export/native/emit.hpp"
#include "postlude/error.hpp"
#include "runtime/tuning.hpp"

namespace postlude::exporting {
namespace {

using namespace native;

// Calls of up to each height share the schedule that suits it, so that an export has few kernels to build. The last
// serves all taller calls too. One CPU kernel serves every blocking, so the CPU can have more.
constexpr std::array<int64_t, 6> kGpuHeights = {16, 64, 128, 512, 2048, 8192};
constexpr std::array<int64_t, 10> kCpuHeights = {4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192};
constexpr int kMostPlans = 96;

// The least shared memory of any GPU from Ampere on.
constexpr int kPortableArchitecture = 86;

class Planner {
 public:
  explicit Planner(RowTraces& traces) : traces_(traces) {}

  Program run(int64_t example) {
    add_plan(example, {example, example}, true);
    int64_t fewest = 0;
    for (const int64_t height : heights()) {
      if (traces_.range.contains(height)) try_to_plan(height, fewest, most_in_class(height));
      fewest = height + 1;
    }
    std::vector<RowRange> ranges;
    for (const Entry& entry : program_->entries) ranges.push_back(entry.range);
    cover(traces_.range, ranges, [&](int64_t m) {
      if (length(program_->entries) == kMostPlans) throw FixedRows{"each M needs a plan of its own"};
      return try_to_plan(m, 0, most_in_class(m));
    });
    return std::move(*program_);
  }

  std::set<ir::BufferId> partly_written;  // by any plan

 private:
  std::span<const int64_t> heights() const {
    return program_->kernels.on_gpu() ? std::span<const int64_t>(kGpuHeights) : kCpuHeights;
  }

  int64_t most_in_class(int64_t m) const {
    const auto height = std::ranges::lower_bound(heights(), m);
    return height < heights().end() - 1 ? *height : kMostRows;
  }

  // A size that the target refuses ends the range, on its side of the example.
  std::optional<RowRange> try_to_plan(int64_t m, int64_t fewest, int64_t most) try {
    return add_plan(m, {fewest, most}, false);
  } catch (const UnsupportedError&) {
    const bool is_above = m > program_->entries[0].range.most();
    traces_.range.narrow_to(is_above ? 0 : m + 1, is_above ? m - 1 : kMostRows);
    return std::nullopt;
  }

  RowRange add_plan(int64_t m, RowRange range, bool is_example) {
    const RowTrace& trace = traces_.holding_at(m);
    runtime::Request request = trace.at(m);
    if (request.options.target == Target::Sm80 && request.device.kind == Device::Kind::Cpu &&
        request.switches.architecture == 0)
      request.switches.architecture = kPortableArchitecture;
    const sizes::GuardScope scope(false);
    if (is_example) request = runtime::as_last_tuned(request);
    request.switches.portable = true;
    const runtime::Planned planned = runtime::plan_request(request);
    if (is_example) {
      program_ = Program{Kernels(planned.architecture == 0  ? Machine::Cpu
                                 : planned.target == "sm90" ? Machine::Sm90
                                                            : Machine::Sm80)};
    } else {
      range.narrow_to(trace.range.fewest(), trace.range.most());
      range.require(trace.range.conditions());
      range.require(scope.guards());
    }
    partly_written.insert(planned.plan.partly_written.begin(), planned.plan.partly_written.end());
    program_->entries.push_back({range, planned.plan.workspace_bytes, list_launches(planned.plan, program_->kernels)});
    return range;
  }

  RowTraces& traces_;
  std::optional<Program> program_;
};

std::vector<std::byte> bytes_of_constant(const ir::Buffer& buffer, const std::byte* data) {
  Size last = 0;
  for (int dim = 0; dim < length(buffer.shape); ++dim) last += (buffer.shape[dim] - 1) * buffer.strides[dim];
  if (contains(buffer.shape, 0)) return {std::byte{}};  // C++ has no empty array
  return {data, data + (last.value() + 1) * ir::bytes_of(buffer.dtype)};
}

Files files_for(const detail::Exportable& exportable, const std::string& name, RowTraces traces) {
  const ir::Signature& example = exportable.request.signature;
  Planner planner(traces);
  Program program = planner.run(rows_of(example));
  for (const auto& [id, data] : exportable.constants)
    program.constants[id] = bytes_of_constant(example.buffers[id], data);
  Interface interface = make_interface(exportable, name, traces);
  interface.partly_written = planner.partly_written;
  return {emit_source(interface, program), header_text(interface, build_command(program.kernels.machine())),
          warning_for(name, traces)};
}

}  // namespace

Files export_native(const detail::Exportable& exportable, const std::string& name) try {
  return files_for(exportable, name, trace_for_any_rows(exportable));
} catch (const FixedRows& fixed) {
  return files_for(exportable, name, only_the_example(exportable, fixed));
}

}  // namespace postlude::exporting
