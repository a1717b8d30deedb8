#include "export/row_traces.hpp"

#include "export/formulas.hpp"
#include "postlude/error.hpp"
#include "runtime/symbolic_call.hpp"
#include "support/text.hpp"

namespace postlude::exporting {
namespace {

using namespace ir;
using runtime::Request;
using sizes::Guard;
using sizes::Substitution;

constexpr int kMostTraces = 8;
constexpr int64_t kMostElements = int64_t{1} << 52;  // which leaves a plan's formulas room within 64 bits

// Any extent that could be a multiple of M starts as a symbol. The trace then shows which of them are.
runtime::Traced trace_with_symbols(const detail::Exportable& exportable, int64_t m, int position) {
  const Request& example = exportable.request;
  const std::vector<Buffer>& buffers = example.signature.buffers;
  const auto outputs = buffers.begin() + example.signature.input_count;
  const std::vector inputs(buffers.begin(), outputs - length(exportable.constants));
  const Shape numbers = runtime::numbers_of(inputs);
  runtime::Positions varying = runtime::all_extents(inputs);
  std::erase_if(varying, [&](int at) { return at < length(inputs[0].shape) ? at != position : numbers[at] % m != 0; });

  runtime::SymbolicCall call(inputs, varying);
  Request request = example;
  request.fixed_by.clear();
  std::ranges::copy(call.inputs(), request.signature.buffers.begin());
  request.graph = exportable.retrace(request.signature.buffers);
  request.signature.buffers.resize(request.signature.input_count);
  return call.finish(request, {outputs, buffers.end()});
}

bool has_varying_b(const Graph& graph) {
  return std::ranges::any_of(graph.canonical_order(graph.results()), [&](NodeId id) {
    return graph[id].is_product() && !std::ranges::all_of(graph[graph[id].operands[1]].shape, &Size::is_constant);
  });
}

std::pair<Request, sizes::Guards> trace_example(const detail::Exportable& exportable) {
  const int64_t m = rows_of(exportable.request.signature);
  if (m < sizes::kLeastSymbol)
    throw FixedRows{"it takes a first argument of two rows or more to tell which others have one for each row"};
  const int position = length(exportable.request.signature.buffers[0].shape) - 2;
  runtime::Traced traced;
  try {
    traced = trace_with_symbols(exportable, m, position);
  } catch (const Error& error) {
    throw FixedRows{text_of("with a symbol for M, it fails: ", error.what())};
  }
  Substitution only_rows(
      [&](int index, int64_t example) { return index == position ? symbol(kRowSymbol, m) : example; });
  sizes::GuardScope scope;
  for (const Guard& guard : traced.guards) scope.add({only_rows(guard.size), guard.relation, guard.branch});
  const sizes::Guards guards = scope.guards();
  Request request = runtime::with_sizes(traced.request, only_rows);
  request.numbers = {m};

  RowRange range;
  range.require(guards);
  if (request.signature.buffers[0].shape[position].is_constant() || range.fewest() == range.most()) {
    throw FixedRows{request.fixed_by.empty() ? "the function has that number written into a shape"
                                             : "it needs M as a plain number, in " + request.fixed_by};
  }
  if (has_varying_b(request.graph)) throw FixedRows{"M is also a product's N or K"};
  return {request, guards};
}

// With one row, a function that squeezes its result gives the same elements in another shape.
bool fit_results(Graph& graph, const Signature& signature) {
  std::vector<NodeId> results = graph.results();
  if (length(signature.buffers) != signature.result(length(results))) return false;
  for (int i = 0; i < length(results); ++i) {
    const Sizes& shape = signature.buffers[signature.result(i)].shape;
    if (squeezed(graph[results[i]].shape) != squeezed(shape)) return false;
    results[i] = graph.reshape(results[i], shape);
  }
  graph.set_results(results);
  return true;
}

// Empty if the function fails at that M, or its results have other shapes than the export declares.
std::optional<RowTrace> trace_at(const detail::Exportable& exportable, Request request, int64_t m) try {
  const sizes::GuardScope scope;
  const bool is_symbol = m >= sizes::kLeastSymbol;
  request.graph = {};
  request.numbers = {m};
  request = with_sizes(request, is_symbol ? Substitution::with_examples({m}) : Substitution::with_constants({m}));
  for (Buffer& buffer : request.signature.buffers) {
    for (int dim = 0; dim < length(buffer.shape); ++dim) {
      if (buffer.shape[dim] == 1) buffer.strides[dim] = 1;
    }
  }
  request.graph = exportable.retrace(request.signature.buffers);
  if (!fit_results(request.graph, request.signature)) return std::nullopt;
  RowTrace trace{request, is_symbol ? RowRange(sizes::kLeastSymbol, kMostRows) : RowRange(m, m)};
  trace.range.require(scope.guards());
  return trace;
} catch (const Error&) {
  return std::nullopt;
}

int64_t most_addressable_rows(const Graph& graph) {
  const sizes::GuardScope unused;
  sizes::Evaluator fits;
  for (const NodeId id : graph.canonical_order(graph.results())) {
    fits.require({kMostElements - element_count(graph[id].shape), Guard::Relation::NotNegative});
    fits.add(graph[id].size);  // which fails where it overflows
  }
  return first_passing(sizes::kLeastSymbol, kMostRows + 1, [&](int64_t m) { return !fits.run({&m, 1}); }) - 1;
}

using Limits = std::vector<std::pair<Guard, std::string>>;  // each with its cause

// A bound that a tighter one implies is left out. So is one that only rules out an M of zero.
std::string describe(const Limits& limits, const RowRange& range) {
  std::vector<std::string> phrases;
  for (const auto& [guard, cause] : limits) {
    RowRange alone;
    alone.require(guard);
    const bool is_lowest = alone.fewest() > 1 && alone.fewest() == range.fewest();
    const bool is_highest = alone.most() < kMostRows && alone.most() == range.most();
    if (is_lowest || is_highest || !alone.conditions().empty())
      phrases.push_back(text_of(Formulas()(guard), " for ", cause));
  }
  return join(phrases, ", and ");
}

// An equality is the likeliest reason why a function fails, as when a reshape needs an even M.
const Guard& blamed_at(int64_t m, const sizes::Guards& guards) {
  return *std::ranges::min_element(guards, {}, [&](const Guard& guard) {
    return std::pair(holds_at(guard, m), guard.relation != Guard::Relation::Zero);
  });
}

}  // namespace

Request RowTrace::at(int64_t m) const { return runtime::with_examples(request, {m}); }

const RowTrace& RowTraces::holding_at(int64_t m) const {
  const auto found = std::ranges::find_if(traces, [&](const RowTrace& trace) { return trace.range.contains(m); });
  if (found == traces.end()) throw FixedRows{text_of("it does other operations at M = ", m)};
  return *found;
}

int64_t rows_of(const Signature& signature) {
  const Sizes& a = signature.buffers[0].shape;
  return a.size() < 2 ? 1 : a[a.size() - 2].example();
}

RowTraces trace_for_any_rows(const detail::Exportable& exportable) {
  const auto [request, guards] = trace_example(exportable);
  RowTraces found{{{request, {sizes::kLeastSymbol, kMostRows}}}, {0, most_addressable_rows(request.graph)}, {}};
  found.traces[0].range.require(guards);
  Limits limits;
  const auto limit_by = [&](const Guard& guard, const std::string& cause) {
    limits.emplace_back(guard, cause);
    found.range.require(guard);
  };
  for (const Guard& guard : guards) {
    if (!guard.branch.empty()) limit_by(guard, "the branch in " + guard.branch);
  }
  cover(found.range, {found.traces[0].range}, [&, &request = request, &guards = guards](int64_t m) {
    std::optional<RowTrace> trace =
        length(found.traces) < kMostTraces ? trace_at(exportable, request, m) : std::nullopt;
    if (trace) return std::optional(found.traces.emplace_back(std::move(*trace)).range);
    if (m < sizes::kLeastSymbol) {
      found.range.narrow_to(m + 1, kMostRows);
    } else {
      limit_by(blamed_at(m, guards), "its shapes");
    }
    return std::optional<RowRange>();
  });
  found.limit = describe(limits, found.range);
  return found;
}

RowTraces only_the_example(const detail::Exportable& exportable, const FixedRows& why) {
  const int64_t m = rows_of(exportable.request.signature);
  return {{{exportable.request, {m, m}}}, {m, m}, why.reason};
}

}  // namespace postlude::exporting
