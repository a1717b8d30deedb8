#include "targets/cuda/emit/emit.hpp"
#include "targets/cuda/kernel/sort_sizes.hpp"

namespace postlude::codegen::cuda {

using namespace ir;

Launch emit_key_index(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                      const KeyIndexSchedule& schedule, const Settings& settings) {
  const lowering::KeyIndex& index = stage.key_index.value();
  const Store& keys = stage.program.stores.at(0);
  Launch launch;
  Printer printer(stage.program, lowering, launch.parameters, Printer::coordinates_of(stage));
  Code body;
  open_loop_kernel(body, kSortThreads);
  body.open("const auto key_of = [&](u32 point)");
  printer.decompose(body, "u32", "point", first_axes(stage.rank));
  const auto access = [&](ValueId id) { return access_or_check(printer, id, false); };
  print_point(body, printer, stage, access, {});
  body.line("return $;", Printer::name(keys.value));
  body.close(";");

  std::vector<std::string> arguments = {launch.parameters.add_count("points", stage.point_count()),
                                        launch.parameters.add_count("key_count", index.key_count),
                                        printer.address(index.by_key, {})};
  if (index.order) {
    for (const BufferId buffer : {*index.order, keys.buffer, schedule.spare, schedule.block_counts, schedule.arrivals})
      arguments.push_back(printer.address(buffer, {}));
    body.line("Sort{$}.run(key_of);", join(arguments));
    launch.local_bytes = kSortSharedWords * bytes_of(DType::Int32);
    launch.blocks_wait = schedule.filled.has_value();
  } else {
    body.line("find_last_writers($, key_of);", join(arguments));
  }
  body.close();

  Code source;
  source.include("targets/cuda/kernel/sort.cuh");
  append_kernel(source, lowering, settings, printer, body);
  launch.source = source.text();
  launch.blocks = schedule.blocks;
  launch.threads = kSortThreads;
  launch.sync_buffer = schedule.filled;
  return launch;
}

}  // namespace postlude::codegen::cuda
