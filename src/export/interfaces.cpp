#include "export/interfaces.hpp"

namespace postlude::exporting {
namespace {

// The user's own names could be keywords or macros, so they appear only in comments.
std::string identifier_of(const runtime::Request& request, ir::BufferId id) {
  const int operands = request.epilogue.operand_count;
  if (id >= request.signature.input_count) return text_of("result_", id - request.signature.input_count);
  if (id >= operands) return text_of("argument_", id - operands);
  const bool is_grouped = request.signature.buffers[operands - 1].dtype == DType::Int32;  // which no operand can be
  if (is_grouped && id == operands - 1) return "ends";
  return id == 0 ? "a" : operands == (is_grouped ? 3 : 2) ? "b" : text_of("b_", id - 1);
}

}  // namespace

native::Interface make_interface(const detail::Exportable& exportable, const std::string& name,
                                 const RowTraces& traces) {
  const ir::Signature& signature = traces.traces[0].request.signature;
  native::Interface interface { name, {}, signature.aliases, traces.range };
  for (ir::BufferId id = 0; id < length(signature.buffers); ++id) {
    const bool is_passed = !exportable.absent.contains(id) && !exportable.constants.contains(id);
    interface.parameters.push_back(
        {signature.buffers[id], is_passed ? identifier_of(exportable.request, id) : "", id >= signature.input_count});
  }
  return interface;
}

std::string warning_for(const std::string& name, const RowTraces& traces) {
  if (traces.limit.empty()) return {};
  if (traces.range.fewest() < traces.range.most()) return text_of(name, "_run needs ", traces.limit);
  return text_of(name, "_run takes only m = ", traces.range.most(), ", because ", traces.limit);
}

}  // namespace postlude::exporting
