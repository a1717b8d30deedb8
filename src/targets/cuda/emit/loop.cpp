#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using lowering::LoopStage;

constexpr int64_t kNearbyElements = 32;

class LoopEmitter {
 public:
  LoopEmitter(const lowering::Lowering& lowering, const LoopStage& stage, const LoopSchedule& schedule, Launch& launch)
      : stage_(schedule.vectors ? schedule.vectors->stage : stage),
        program_(stage_.program),
        lowering_(lowering),
        schedule_(schedule),
        launch_(launch),
        printer_(program_, lowering, launch.parameters, Printer::coordinates_of(stage_)) {}

  Code emit(const Settings& settings) {
    const Size terms = stage_.most_terms();
    body_.line("using Index = $;", max(terms, stage_.point_count()) < (int64_t{1} << 31) ? "u32" : "i64");
    body_.open("extern \"C\" __global__ void __launch_bounds__($) postlude(const __grid_constant__ Parameters p)",
               kLoopThreads);
    body_.line("wait_for_previous_kernel();\nlet_next_kernel_start();");
    if (schedule_.uses_teams) {
      emit_with_teams();
    } else {
      emit_elementwise();
    }
    body_.close();
    Code source;
    source.include("targets/cuda/kernel/team.cuh");
    source.include("targets/cuda/kernel/vector.cuh");
    append_kernel(source, lowering_, settings, printer_, body_);
    return source;
  }

 private:
  std::string index_parameter(const std::string& name, const Size& value) {
    return fill_in("Index($)", launch_.parameters.add_integer(name, value));
  }

  // Nearby loads share one pointer, and equal vectors are loaded once.
  std::string element_of_vector(ValueId id) {
    const Instruction& load = program_[id];
    const VectorLoad& vector = schedule_.vectors->loads.at(id);
    const std::string_view type = printer_.stored_type(load.buffer);
    const int64_t first = vector.index.constant.value();
    const int64_t origin = floor_div(first, kNearbyElements) * kNearbyElements;
    return fill_in("widen<$>(load_vector<$>($ + $).at[$])", type, vector.count,
                   printer_.address(load.buffer, {origin, vector.index.terms}), first - origin,
                   load.index.constant - first);
  }

  void emit_point() {
    print_point(
        body_, printer_, stage_,
        [&](ValueId id) {
          if (schedule_.vectors && schedule_.vectors->loads.contains(id)) return element_of_vector(id);
          const bool is_check = program_[id].opcode == Opcode::Check;
          return is_check ? check_element(printer_, id, {}, false) : access_element(printer_, id);
        },
        [&](ValueId id, const std::function<void()>& print_term) {
          const std::string total = Printer::name(id);
          const std::string terms = index_parameter(text_of("terms", id), stage_.term_count(id));
          // No load is behind a branch, so all of a batch are in flight together.
          body_.open("for (Index first = team.member(); first < $; first += $ * team.size)", terms,
                     schedule_.term_batch);
          body_.open("UNROLL for (int j = 0; j < $; ++j)", schedule_.term_batch);
          body_.line("const Index term = first + j * team.size;\nconst auto before = $;", total);
          printer_.decompose(body_, "Index", fill_in("min(term, $ - 1)", terms),
                             {program_[id].over.begin(), program_[id].over.end()});
          print_term();
          body_.line("$ = term < $ ? $ : before;", total, terms, total);
          body_.close();
          body_.close();
          body_.line("$ = team.reduce($, $);", total, total, printer_.combiner(id));
        });
  }

  // A thread's points are spread evenly along the innermost axis, so that a warp's are neighbours. All are loaded
  // before any is stored.
  void emit_elementwise() {
    const Axis inner = stage_.rank - 1;
    const int points = schedule_.thread_points;
    body_.line("const Index item = Index(blockIdx.x) * $ + threadIdx.x, spacing = $, line = $;", kLoopThreads,
               index_parameter("spacing", schedule_.point_spacing), printer_.extent(inner));
    body_.line("if (item >= $) return;", index_parameter("items", schedule_.busy_threads));
    printer_.decompose(body_, "Index", "item / spacing", first_axes(inner));
    const Store& first = program_.stores[0];
    const std::string_view type = printer_.stored_type(first.buffer);
    const std::string vector = fill_in("Vector<Stored<$>, $>", type, program_.stores.size());
    body_.line("$ values[$];", vector, points);
    const auto open_points = [&] {
      body_.open("UNROLL for (int j = 0; j < $; ++j)", points);
      body_.line("const Index place = item % spacing + j * spacing, $ = min(place, line - 1);",
                 printer_.coordinate(inner));
    };
    open_points();
    emit_point();
    body_.line("values[j] = narrow_all<$>({$});", type,
               join(program_.stores, ", ", [](const Store& store) { return Printer::name(store.value); }));
    body_.close();
    open_points();
    body_.line("if (place < line) store_vector($, values[j]);", printer_.address(first.buffer, first.address));
    body_.close();
  }

  void emit_with_teams() {
    const Size points = stage_.point_count();
    ParameterBlock& parameters = launch_.parameters;
    body_.line("const Team team{$, $};", parameters.add_count("team_size", schedule_.team_size),
               parameters.add_count("team_spacing", schedule_.team_spacing));
    body_.line("const Index points = $, place = Index(blockIdx.x) * ($ / team.size) + team.number();",
               index_parameter("points", points), kLoopThreads);
    printer_.decompose(body_, "Index", "min(place, points - 1)", first_axes(stage_.rank));
    emit_point();
    const Store& store = program_.stores.at(0);
    body_.line("if (place < points && team.member() == 0) *($) = narrow<$>($);",
               printer_.address(store.buffer, store.address), printer_.stored_type(store.buffer),
               Printer::name(store.value));
  }

  const LoopStage& stage_;
  const Program& program_;
  const lowering::Lowering& lowering_;
  const LoopSchedule& schedule_;
  Launch& launch_;
  Printer printer_;
  Code body_;
};

}  // namespace

Launch emit_loop(const lowering::Lowering& lowering, const LoopStage& stage, const LoopSchedule& schedule,
                 const Settings& settings) {
  Launch launch;
  launch.source = LoopEmitter(lowering, stage, schedule, launch).emit(settings).text();
  launch.blocks = schedule.blocks;
  launch.threads = kLoopThreads;
  launch.local_bytes = schedule.shared_bytes();
  return launch;
}

}  // namespace postlude::codegen::cuda
