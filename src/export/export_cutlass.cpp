#include "export/cutlass/emit.hpp"
#include "export/formats.hpp"
#include "export/interfaces.hpp"
#include "support/invariant.hpp"

namespace postlude::exporting {
namespace {

using native::kSampleRows;

// A lowering refers to its graph and its signature.
struct Lowered {
  explicit Lowered(const runtime::Request& request)
      : graph(transforms::optimise(request.graph, {})),
        signature(request.signature),
        lowering(cutlass::lower(graph, signature)) {}

  const lowering::ProductStage& stage() const { return lowering.products.front(); }

  ir::Graph graph;
  ir::Signature signature;
  lowering::Lowering lowering;
};

Linear line_through(int64_t first, int64_t second) {
  const std::optional<Linear> number = Linear::through(first, second);
  expect(number.has_value(), "extents and strides are linear in M");
  return *number;
}

// The largest M at which a count stays within its limit.
int64_t most_rows(Linear count, int64_t limit, std::string_view what) {
  if (count.base > limit) throw cutlass::refusal(text_of("it has more than ", limit, " ", what));
  return count.slope == 0 ? cutlass::kMostRows : (limit - count.base) / count.slope;
}

int64_t most_rows(const lowering::ProductStage& first, const lowering::ProductStage& second) {
  using lowering::kRow;
  return std::min(most_rows(line_through(first.extent(kRow), second.extent(kRow)), cutlass::kMostRows, "rows"),
                  most_rows(line_through(first.batch_count(), second.batch_count()), cutlass::kMostBatches, "batches"));
}

// CUTLASS works out its own grids, so all that M changes is extents and strides. Two samples give each as a line.
std::string emit_for_any_m(const Lowered& first, const Lowered& second, const Interface& interface,
                           const cutlass::Settings& settings) {
  const auto sample = [&](const Lowered& lowered, Shape& numbers) {
    return cutlass::emit_source(lowered.lowering, interface, settings, [&](int64_t number) {
      numbers.push_back(number);
      return std::string();
    });
  };
  Shape low;
  Shape high;
  expect(sample(first, low) == sample(second, high), "M changes only a visitor tree's numbers");
  std::size_t next = 0;
  return cutlass::emit_source(first.lowering, interface, settings,
                              [&](int64_t number) { return line_through(number, high.at(next++)).to_string(); });
}

}  // namespace

Files export_cutlass(const detail::Exportable& exportable, const std::string& name, int architecture) {
  const runtime::Request& request = exportable.request;
  const cutlass::Settings settings{architecture, request.options.precise, request.options.tf32};
  const auto files = [&](const Lowered& first, const Lowered& second, const Interface& interface) -> Files {
    return {emit_for_any_m(first, second, interface, settings),
            header_text(interface, cutlass::build_command(architecture)),
            {}};
  };
  try {
    const Scalable scalable = make_scalable(exportable);
    const Lowered first(scalable.request_at(kSampleRows[0]));
    const Lowered second(scalable.request_at(kSampleRows[1]));
    return files(first, second,
                 scalable_interface(exportable, name, scalable, most_rows(first.stage(), second.stage())));
  } catch (const FixedRows& fixed) {
    const Lowered only(request);
    most_rows(only.stage(), only.stage());  // for its refusals
    Files made = files(only, only, fixed_interface(exportable, name));
    made.warning = fixed.reason;
    return made;
  }
}

}  // namespace postlude::exporting
