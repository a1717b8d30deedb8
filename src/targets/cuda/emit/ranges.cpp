#include "targets/cuda/emit/ranges.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr std::size_t kMostParameterBytes = 3840;  // of a kernel's 4 KiB, which leaves some for its other parts

// A range's `Config`, with the members that may differ between ranges made equal, so that the rest can be compared.
std::string shared_config(ProductStage stage, ProductSchedule chosen, const ProductStage& first,
                          const Settings& settings) {
  stage.program.extents[kGroup] = first.extent(kGroup);
  Accesses& accesses = chosen.schedule.accesses;
  accesses.staged_passes = 0, accesses.loading_passes = 0, accesses.loaded_subtiles = 0;
  Code code;
  emit_config(code, stage, chosen, settings);
  return code.text();
}

void emit_shared_mainloop(Code& code, ParameterBlock& parameters, const Lowering& lowering,
                          std::span<const ProductStage> ranges, std::span<const ProductSchedule> chosen,
                          const Settings& settings) {
  std::vector<ParameterBlock> blocks;
  std::set<std::string> texts;
  for (int i = 0; i < length(ranges); ++i) {
    ParameterBlock& own = blocks.emplace_back(parameters, "p.operands[tile.range]");
    Printer printer(ranges[i].program, lowering, own, Printer::coordinates_of(ranges[i]));
    Code hooks;
    emit_mainloop_hooks(hooks, printer, lowering, ranges[i], chosen[i]);
    if (i == 0) code.append(hooks.text());
    texts.insert(shared_config(ranges[i], chosen[i], ranges[0], settings) + own.declaration() + hooks.text());
  }
  if (texts.size() > 1) throw RangesApart{};
  parameters.nest("operands", blocks);
}

// Prints the function that finds which range holds the tile that is `across` from the left. It makes `across` count
// from that range's first tile, and returns how many tiles each of the range's groups has.
void emit_enter_range(Code& code, ParameterBlock& parameters, std::span<const ProductSchedule> chosen) {
  code.open("FN int enter_range(const Parameters& p, Tile& tile, int& across)");
  for (int i = 0; i < length(chosen); ++i) {
    const SlotCounts& tiles = chosen[i].tiles;
    const std::string columns = parameters.add_count(text_of("column_tiles", i), tiles.columns);
    if (i + 1 == length(chosen)) {
      code.line("return $;", columns);
      break;
    }
    const std::string count = parameters.add_count(text_of("tiles_across", i), tiles.groups * tiles.columns);
    code.line("if (across < $) return $;\nacross -= $, tile.range = $;", count, columns, count, i + 1);
  }
  code.close();
}

}  // namespace

void emit_ranges(Code& code, ParameterBlock& parameters, const Lowering& lowering, std::span<const ProductStage> ranges,
                 std::span<const ProductSchedule> chosen, const Settings& settings) {
  emit_enter_range(code, parameters, chosen);
  emit_shared_mainloop(code, parameters, lowering, ranges, chosen, settings);
  std::vector<std::string> names;
  for (int i = 0; i < length(ranges); ++i) {
    ParameterBlock own(parameters, text_of("p.range", i));
    Printer printer(ranges[i].program, lowering, own, Printer::coordinates_of(ranges[i]));
    const Accesses& accesses = chosen[i].schedule.accesses;
    code.open("struct $", names.emplace_back(text_of("Range", i)));
    code.line("using Staging = StagingSlots<$, $, $>;", accesses.staged_passes, accesses.loading_passes,
              accesses.loaded_subtiles);
    code.line("static constexpr bool kStagesWithoutTma = $;", accesses.staged_passes > 0 && !accesses.uses_tma());
    emit_epilogue(code, printer, chosen[i], allows_fast_math(lowering, settings));
    code.close(";");
    parameters.nest(text_of("range", i), {&own, 1});
  }
  code.line("using Epilogue = EpilogueOfRanges<0, $>;", join(names));
  if (parameters.bytes().size() > kMostParameterBytes) throw RangesApart{};
}

}  // namespace postlude::codegen::cuda
