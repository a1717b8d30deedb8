#include "export/cutlass/emit.hpp"
#include "export/formats.hpp"
#include "export/interfaces.hpp"

namespace postlude::exporting {
namespace {

// Odd, so that the tree counts on no alignment that comes from M, and tall, so that the rows are the product's rows.
constexpr int64_t kUsualRows = (1 << 20) + 1;

// CUTLASS works out its own grids, so one tree serves every M at which its guards hold.
Files files_for(const detail::Exportable& exportable, const std::string& name, int architecture, RowTraces traces) {
  const RowTrace& trace = traces.traces[0];
  const int64_t example = rows_of(exportable.request.signature);
  const runtime::Request request = trace.at(trace.range.contains(kUsualRows) ? kUsualRows : example);
  const cutlass::Settings settings{architecture, request.options.precise, request.options.tf32};

  const sizes::GuardScope scope(false);
  const ir::Graph graph = transforms::optimise(request.graph, {});
  const lowering::Lowering lowering = cutlass::lower(graph, request.signature);
  const lowering::ProductStage& stage = lowering.products.front();
  if (stage.extent(lowering::kRow) > cutlass::kMostRows)
    throw cutlass::refusal(text_of("it has more than ", cutlass::kMostRows, " rows"));
  if (stage.batch_count() > cutlass::kMostBatches)
    throw cutlass::refusal(text_of("it has more than ", cutlass::kMostBatches, " batches"));
  // Printing makes decisions too, and the range that it prints must know of them.
  cutlass::emit_source(lowering, make_interface(exportable, name, traces), settings);
  traces.range.require(trace.range.conditions());
  traces.range.require(scope.guards());
  traces.range.narrow_to(trace.range.fewest() > sizes::kLeastSymbol ? trace.range.fewest() : 0, trace.range.most());
  if (!traces.range.contains(example)) throw FixedRows{"a visitor tree for other values of M does not suit this one"};

  const native::Interface interface = make_interface(exportable, name, traces);
  return {cutlass::emit_source(lowering, interface, settings),
          header_text(interface, cutlass::build_command(architecture)), warning_for(name, traces)};
}

}  // namespace

Files export_cutlass(const detail::Exportable& exportable, const std::string& name, int architecture) try {
  return files_for(exportable, name, architecture, trace_for_any_rows(exportable));
} catch (const FixedRows& fixed) {
  return files_for(exportable, name, architecture, only_the_example(exportable, fixed));
}

}  // namespace postlude::exporting
