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
    open_loop_kernel(body_, kLoopThreads, schedule_.resident_blocks);
    for (const Fault fault : faults()) body_.line("bool $ = true;", flag_of(fault));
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

  // Nearby loads are printed as one address plus a constant, so the compiler keeps one pointer for them all. It also
  // merges the loads of elements that lie in one vector, as their expressions are equal.
  std::string element_of_vector(ValueId id) {
    const Instruction& load = program_[id];
    const VectorLoad& vector = schedule_.vectors->loads.at(id);
    const std::string_view type = printer_.stored_type(load.buffer);
    const int64_t first = vector.index.constant.value();
    const int64_t origin = floor_div(first, kNearbyElements) * kNearbyElements;
    const std::string address = address_at(printer_, id, {origin, vector.index.terms});
    return fill_in("widen<$>(load_vector<$>($ + $).at[$])", type, vector.count, address, first - origin,
                   load.index.constant - first);
  }

  // A position along a line of vectors, in 32 bits where those are enough, which halves the work of comparing it.
  std::optional<std::string> position_in_vectors(const Affine& index) const {
    if (!schedule_.vectors || index.terms.size() != 1 || !index.constant.is_constant()) return std::nullopt;
    const auto& [axis, step] = *index.terms.begin();
    if (!step.is_constant() || step != schedule_.vectors->lanes || index.constant < 0 || index.constant >= step ||
        program_.extents[axis] * step >= (int64_t{1} << 31))
      return std::nullopt;
    return fill_in("i64(u32($) * $ + $)", printer_.coordinate(axis), step, index.constant);
  }

  // The faults that the kernel reports. Division by zero is not among them, since PyTorch allows it on a GPU.
  std::set<Fault> faults() const {
    std::set<Fault> found;
    for (ValueId id = 0; id < program_.value_count(); ++id) {
      if (program_[id].opcode == Opcode::Check && program_[id].fault != Fault::Divisor)
        found.insert(program_[id].fault);
    }
    return found;
  }

  static std::string flag_of(Fault fault) { return text_of("passed", static_cast<int>(fault)); }

  // A branch to the assertion would keep the loads after it from starting early. Loads are safe at any index, so checks
  // only clear a flag, and this asserts the flags before anything is stored.
  void emit_checks() {
    for (const Fault fault : faults()) body_.line("check($, true, \"postlude: $\");", flag_of(fault), name_of(fault));
  }

  bool only_masks_floats(ValueId check) const {
    for (ValueId id = check; id < program_.value_count(); ++id) {
      const Instruction& user = program_[id];
      const bool is_mask = user.opcode == Opcode::Apply && user.op == Op::Where && is_floating(user.type) &&
                           program_[user.operands[2]].opcode == Opcode::Constant;
      if (contains(user.operands, check) && !is_mask) return false;
    }
    return true;
  }

  std::string access(ValueId id) {
    const Instruction& instruction = program_[id];
    if (schedule_.vectors && schedule_.vectors->loads.contains(id)) return element_of_vector(id);
    if (instruction.opcode == Opcode::Iota) {
      if (const std::optional<std::string> position = position_in_vectors(instruction.index)) return *position;
    }
    if (instruction.opcode != Opcode::Check) return access_element(printer_, id);
    std::string holds = Printer::name(instruction.operands[1]);
    if (instruction.fault != Fault::Divisor) body_.line("$ &= $;", flag_of(instruction.fault), holds);
    // A bad index makes the kernel fail before it stores anything, so there is no need to mask what that index loads.
    return instruction.fault == Fault::Index && only_masks_floats(id) ? "true" : holds;
  }

  // Terms past the end are clamped and then masked. With no branch, all of a batch's loads are in flight together.
  void emit_fixed_terms(const std::vector<ValueId>& totals, const std::function<void()>& define_terms) {
    const Size count = stage_.term_count(totals[0]);
    const std::string terms = index_parameter(text_of("terms", totals[0]), count);
    const Axes& over = program_[totals[0]].over;
    const bool is_whole = schedule_.is_serial && count % schedule_.term_batch == 0;
    body_.open("for (Index first = team.member(); first < $; first += $ * team.size)", terms, schedule_.term_batch);
    body_.open("UNROLL for (int j = 0; j < $; ++j)", schedule_.term_batch);
    body_.line("const Index term = first + j * team.size;");
    printer_.decompose(body_, "Index", is_whole ? "term" : fill_in("min(term, $ - 1)", terms),
                       {over.begin(), over.end()});
    define_terms();
    for (const ValueId id : totals)
      body_.line("$ = where($, $, $);", Printer::name(id), is_whole ? "true" : "term < " + terms,
                 printer_.with_term(id), Printer::name(id));
    body_.close();
    body_.close();
  }

  // Many points have one term or none, so what is left after the whole batches is taken one term at a time.
  void emit_counted_terms(const std::vector<ValueId>& totals, ValueId count,
                          const std::function<void()>& define_terms) {
    const int depth = body_.depth();
    body_.open("");
    body_.line("Index first = team.member();");
    for (const int batch : std::set<int, std::greater<>>{schedule_.term_batch, 1}) {
      body_.open("ROLLED for (; first + $ * team.size < Index($); first += $ * team.size)", batch - 1,
                 Printer::name(count), batch);
      body_.open("UNROLL for (int j = 0; j < $; ++j)", batch);
      body_.line("const Index $ = first + j * team.size;", printer_.coordinate(*program_[totals[0]].over.begin()));
      define_terms();
      for (const ValueId id : totals) body_.line("$ = $;", Printer::name(id), printer_.with_term(id));
      body_.close_to(depth + 1);
    }
    body_.close();
  }

  void emit_point() {
    print_point(
        body_, printer_, stage_, [&](ValueId id) { return access(id); },
        [&](const std::vector<ValueId>& totals, const std::function<void()>& define_terms) {
          if (const std::optional<ValueId> count = program_[totals[0]].term_count()) {
            emit_counted_terms(totals, *count, define_terms);
          } else {
            emit_fixed_terms(totals, define_terms);
          }
          if (schedule_.is_serial) return;
          body_.open("if (team.size > 1)");
          for (const ValueId id : totals)
            body_.line("$ = team.reduce($, $);", Printer::name(id), Printer::name(id), printer_.combiner(id));
          body_.close();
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
    if (first.offset) body_.line("i64 offsets[$];\nbool is_stored[$];", points, points);
    const auto open_points = [&] {
      body_.open("UNROLL for (int j = 0; j < $; ++j)", points);
      body_.line("const Index place = item % spacing + j * spacing, $ = min(place, line - 1);",
                 printer_.coordinate(inner));
    };
    open_points();
    emit_point();
    body_.line("values[j] = $;", vector_to_store(printer_, program_.stores));
    if (first.offset)
      body_.line("offsets[j] = $, is_stored[j] = $;", Printer::name(*first.offset), Printer::name(first.when.value()));
    body_.close();
    emit_checks();
    open_points();
    body_.line("if (place < line$) store_vector($$, values[j]);", first.offset ? " && is_stored[j]" : "",
               printer_.address(first.buffer, first.address), first.offset ? " + offsets[j]" : "");
    body_.close();
  }

  void emit_with_teams() {
    const Size points = stage_.point_count();
    ParameterBlock& parameters = launch_.parameters;
    if (schedule_.is_serial) {
      body_.line("constexpr Team team{1, $};", kLoopThreads);
    } else {
      body_.line("const Team team{$, $};", parameters.add_count("team_size", schedule_.team_size),
                 parameters.add_count("team_spacing", schedule_.team_spacing));
    }
    body_.line("const Index points = $, place = Index(blockIdx.x) * ($ / team.size) + team.number();",
               index_parameter("points", points), kLoopThreads);
    printer_.decompose(body_, "Index", "min(place, points - 1)", first_axes(stage_.rank));
    emit_point();
    emit_checks();
    body_.line("if (place >= points || team.member() != 0) return;");
    const int lanes = schedule_.vectors ? schedule_.vectors->lanes : 1;
    for (int first = 0; first < length(program_.stores); first += lanes) {
      const Store& store = program_.stores[first];
      body_.line("$store_vector($, $);", store.when ? fill_in("if ($) ", Printer::name(*store.when)) : "",
                 address_of(printer_, store),
                 vector_to_store(printer_, std::span(program_.stores).subspan(first, lanes)));
    }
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
