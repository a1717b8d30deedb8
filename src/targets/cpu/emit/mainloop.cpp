#include "targets/cpu/emit/decoding.hpp"
#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;
using Loop = Method::Loop;

std::string_view gather_of(const Operand& operand) {
  return !operand.gather ? "none" : operand.gather->is_along_k ? "k" : "lines";
}

std::string source_for(const ProductStage& stage, const Method& method, const Decoder* decoder) {
  Code source = begin_product_source(stage, method);
  source.line("using Operand = $;", type_name(stage.operand_dtype));
  source.line("using SourceA = $;\nusing SourceB = $;", type_name(method.a_dtype), type_name(method.b_dtype));
  source.line("constexpr int kTileRows = $, kTileColumns = $;", method.tile_rows, method.tile_columns);
  const bool amx = method.instruction == Method::Instruction::Amx;
  source.include(amx                                               ? "targets/cpu/kernel/amx.hpp"
                 : method.instruction == Method::Instruction::Vnni ? "targets/cpu/kernel/vnni.hpp"
                                                                   : "targets/cpu/kernel/fma.hpp");
  source.include("targets/cpu/kernel/gather.hpp");
  source.line("constexpr Gather kGatherA = Gather::$, kGatherB = Gather::$;", gather_of(stage.a),
              gather_of(stage.b[0]));
  if (decoder != nullptr) emit_decoder(source, *decoder);
  if (method.loop == Loop::Packed) {
    source.include(amx ? "targets/cpu/kernel/matrix_tile.hpp" : "targets/cpu/kernel/vector_tile.hpp");
    source.include("targets/cpu/kernel/pack.hpp");
    source.line("constexpr Packing kPackA = Packing::$, kPackB = Packing::$;", name_of(method.a), name_of(method.b));
    source.line("constexpr int kPackedRows = $;", method.packed_rows());
    source.include(decoder != nullptr ? "targets/cpu/kernel/decoding/pack_b.hpp" : "targets/cpu/kernel/pack_b.hpp");
    source.include("targets/cpu/kernel/mainloop.hpp");
  } else if (method.loop == Loop::Dots) {
    source.include(decoder != nullptr ? "targets/cpu/kernel/decoding/dot_mainloop.hpp"
                                      : "targets/cpu/kernel/dot_mainloop.hpp");
  } else {
    if (decoder != nullptr) source.line("constexpr int kSteps = $;", method.k_unit);
    source.include(decoder != nullptr ? "targets/cpu/kernel/decoding/row_mainloop.hpp"
                                      : "targets/cpu/kernel/row_mainloop.hpp");
  }
  return source.text();
}

// Each part's mainloop has a namespace and a name of its own, and the one that is exported passes a task on to them.
std::string source_for_mixed_parts(const ProductStage& stage, const MethodChoice& choice) {
  Code apart;
  Code source = begin_product_source(stage, choice.method);
  source.include("targets/cpu/kernel/decoding/task.hpp");
  source.open("extern \"C\" void mainloop(const Task& task)");
  for (int part = 0; part < stage.parts(); ++part) {
    const auto& [method, decoder] = choice.parts[part];
    apart.line("#define mainloop mainloop$\nnamespace part$ {\n$}\n#undef mainloop\n", part, part,
               source_for(stage, method, &decoder));
    source.line("if (static_cast<const DecodingTask&>(task).only_part == $)", part);
    source.line("  part$::mainloop$(reinterpret_cast<const part$::Task&>(task));", part, part, part);
  }
  source.close();
  return apart.text() + source.text();
}

}  // namespace

Code begin_product_source(const ProductStage& stage, const Method& method) {
  Code source = begin_source(method.real, method.lanes);
  source.line("using Sum = $;", type_name(compute_dtype(stage.operand_dtype)));
  return source;
}

std::string mainloop_source(const ProductStage& stage, const MethodChoice& choice) {
  if (choice.has_mixed_parts()) return source_for_mixed_parts(stage, choice);
  return source_for(stage, choice.method, choice.parts.empty() ? nullptr : &choice.parts[0].decoder);
}

}  // namespace postlude::codegen::cpu
