#include <bit>

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using lowering::LoopStage;

constexpr int kThreads = 512;
constexpr int kLeastPoints = 4;  // for each thread: loads in flight, and points to share one division
constexpr int kTermsPerThread = 4;
constexpr int kLongBatch = 16;  // of terms, where there are many and a program is short enough to be repeated so often
constexpr int kShortProgram = 12;

int64_t power_of_two_from(int64_t x) { return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(x))); }

// Whether some load finds its next term nearer than its next point.
bool terms_are_adjacent(const LoopStage& stage) {
  for (ValueId id = 0; id < stage.program.value_count(); ++id) {
    for (const auto& [axis, stride] : stage.program[id].index.terms) {
      if (stage.program[id].opcode == Opcode::Load && axis >= stage.rank && std::abs(stride) == 1) return true;
    }
  }
  return false;
}

class LoopEmitter {
 public:
  LoopEmitter(const lowering::Lowering& lowering, const LoopStage& stage, const Gpu& gpu, Launch& launch)
      : stage_(stage),
        program_(stage.program),
        lowering_(lowering),
        gpu_(gpu),
        launch_(launch),
        printer_(program_, lowering, launch.parameters, Printer::coordinates_of(stage)) {}

  Code emit(const Settings& settings) {
    const int64_t terms = stage_.most_terms();
    body_.line("using Index = $;", std::max(terms, stage_.point_count()) < (int64_t{1} << 31) ? "u32" : "i64");
    body_.open("extern \"C\" __global__ void __launch_bounds__($) postlude(const __grid_constant__ Parameters p)",
               kThreads);
    body_.line("wait_for_previous_kernel();\nlet_next_kernel_start();");
    if (terms > 1 || stage_.rank == 0) {
      emit_with_teams(terms);
    } else {
      emit_elementwise();
    }
    body_.close();
    Code source;
    source.include("targets/cuda/kernel/team.cuh");
    append_kernel(source, lowering_, settings, printer_, body_);
    return source;
  }

 private:
  std::string index_parameter(const std::string& name, int64_t value) {
    return fill_in("Index($)", launch_.parameters.add_integer(name, value));
  }

  void emit_point() {
    print_point(
        body_, printer_, stage_,
        [&](ValueId id) {
          const bool is_check = program_[id].opcode == Opcode::Check;
          return is_check ? check_element(printer_, id, {}, false) : access_element(printer_, id);
        },
        [&](ValueId id, const std::function<void()>& print_term) {
          const std::string total = Printer::name(id);

          const std::string terms = index_parameter(text_of("terms", id), stage_.term_count(id));
          // No load is behind a branch, so all of a batch are in flight together.
          body_.open("for (Index first = team.member(); first < $; first += $ * team.size)", terms, batch_);
          body_.open("UNROLL for (int j = 0; j < $; ++j)", batch_);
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

  std::string store(const std::string& value) {
    const Store& only = program_.stores.at(0);
    return fill_in("*($) = narrow<$>($);", printer_.address(only.buffer, only.address),
                   printer_.stored_type(only.buffer), value);
  }

  // A thread's points are spread evenly along the innermost axis, so that a warp's are neighbours. All are loaded
  // before any is stored.
  void emit_elementwise() {
    const Axis inner = stage_.rank - 1;
    // It takes more narrow elements to keep memory busy.
    const bool narrow =
        bytes_of(lowering_.buffers[program_.stores[0].buffer].dtype) < 4 && program_.value_count() <= kShortProgram;
    const int points = narrow ? 2 * kLeastPoints : kLeastPoints;
    const int64_t spacing = ceil_div(program_.extents[inner], points);
    const int64_t items = stage_.point_count() / program_.extents[inner] * spacing;
    body_.line("const Index item = Index(blockIdx.x) * $ + threadIdx.x, spacing = $, line = $;", kThreads,
               index_parameter("spacing", spacing), printer_.extent(inner));
    body_.line("if (item >= $) return;", index_parameter("items", items));
    printer_.decompose(body_, "Index", "item / spacing", first_axes(inner));
    body_.line("$ values[$];", printer_.type(program_.stores[0].value), points);
    const auto open_points = [&] {
      body_.open("UNROLL for (int j = 0; j < $; ++j)", points);
      body_.line("const Index place = item % spacing + j * spacing, $ = min(place, line - 1);",
                 printer_.coordinate(inner));
    };
    open_points();
    emit_point();
    body_.line("values[j] = $;", Printer::name(program_.stores[0].value));
    body_.close();
    open_points();
    body_.line("if (place < line) $", store("values[j]"));
    body_.close();
    launch_.blocks = ceil_div(items, kThreads);
  }

  void emit_with_teams(int64_t terms) {
    const int64_t points = stage_.point_count();
    const bool adjacent = terms_are_adjacent(stage_);
    // Otherwise neighbouring threads take neighbouring points, and teams grow only as far as it takes to fill the GPU.
    const int64_t to_fill = power_of_two_from(ceil_div(int64_t{2} * kThreads * gpu_.multiprocessors, points));
    const int64_t most =
        adjacent ? kThreads : std::min(to_fill, kThreads / std::min<int64_t>(power_of_two_from(points), 16));
    const int64_t size = std::min(most, power_of_two_from(ceil_div(terms, kTermsPerThread)));
    if (terms >= size * kLongBatch * 3 / 4 && program_.value_count() <= kShortProgram) batch_ = kLongBatch;
    ParameterBlock& parameters = launch_.parameters;
    body_.line("const Team team{$, $};", parameters.add_count("team_size", size),
               parameters.add_count("team_spacing", adjacent ? 1 : kThreads / size));
    body_.line("const Index points = $, place = Index(blockIdx.x) * ($ / team.size) + team.number();",
               index_parameter("points", points), kThreads);
    printer_.decompose(body_, "Index", "min(place, points - 1)", first_axes(stage_.rank));
    emit_point();
    body_.line("if (place < points && team.member() == 0) $", store(Printer::name(program_.stores[0].value)));
    launch_.blocks = ceil_div(points, kThreads / size);
    launch_.local_bytes = kThreads * sizeof(double);
  }

  const LoopStage& stage_;
  const Program& program_;
  const lowering::Lowering& lowering_;
  const Gpu& gpu_;
  Launch& launch_;
  Printer printer_;
  Code body_;
  int batch_ = kTermsPerThread;
};

}  // namespace

Launch emit_loop(const lowering::Lowering& lowering, const LoopStage& stage, const Settings& settings) {
  Launch launch;
  launch.source = LoopEmitter(lowering, stage, settings.gpu, launch).emit(settings).text();
  launch.threads = kThreads;
  return launch;
}

}  // namespace postlude::codegen::cuda
