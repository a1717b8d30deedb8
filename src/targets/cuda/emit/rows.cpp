#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

class RowEmitter {
 public:
  RowEmitter(Code& code, Printer& printer, const Lowering& lowering, const RowSchedule& schedule, bool has_wgmma)
      : code_(code),
        printer_(printer),
        lowering_(lowering),
        schedule_(schedule),
        stage_(schedule.loop.stage),
        program_(stage_.program),
        has_wgmma_(has_wgmma) {}

  void emit() {
    code_.open("template <bool kOnlyPrefetches> FN void run_rows(const Parameters& p, int item, RowTeam<$, $> team)",
               schedule_.threads, schedule_.team_size);
    const Size rows = stage_.point_count();
    code_.line("using Index = $;", rows < (int64_t{1} << 31) ? "u32" : "i64");
    code_.line("const Index rows = $, place = Index(item) * team.kTeams + team.number();",
               printer_.parameters().add_integer("row_count", rows));
    printer_.decompose(code_, "Index", "min(place, rows - 1)", first_axes(stage_.rank));
    emit_early_loads();
    code_.line("if (kOnlyPrefetches) return;");
    print_point(
        code_, printer_, stage_, [&](ValueId id) { return access(id); },
        [&](const std::vector<ValueId>& totals, const std::function<void()>& define_terms) {
          emit_reductions(totals, define_terms);
        });
    std::set<Axes> lines;
    for (const Store& store : program_.stores) lines.insert(schedule_.line_of(store.over));
    for (const Axes& line : lines) emit_stores(line);
    code_.close();
  }

 private:
  using VectorKey = std::tuple<BufferId, Affine, int>;

  // Steps past the end of the line repeat its last one, so that no load is behind a branch.
  void open_line(const Axes& line) {
    code_.open("UNROLL for (int j = 0; j < $; ++j)", schedule_.thread_steps(line));
    code_.line("const u32 step = team.member() + j * team.kSize, length = 1$;",
               join(line, "", [&](Axis axis) { return fill_in(" * u32($)", printer_.extent(axis)); }));
    code_.line("const bool is_inside = step < length;");
    printer_.decompose(code_, "u32", "min(step, length - 1)", {line.begin(), line.end()});
  }

  std::string vector_address(ValueId id) { return address_at(printer_, id, schedule_.loop.loads.at(id).index); }

  std::string load_vector(ValueId id) {
    return fill_in("load_vector<$>($)", schedule_.loop.loads.at(id).count, vector_address(id));
  }

  // A line is the set of axes that one loop over a row runs along. Each reduction and each store has one.
  std::set<Axes> lines() const {
    std::set<Axes> found;
    for (ValueId id = 0; id < program_.value_count(); ++id) found.insert(program_[id].over);
    for (const Store& store : program_.stores) found.insert(schedule_.line_of(store.over));
    found.erase(Axes{});
    return found;
  }

  // Issues all of a row's loads first, even those that only its last pass needs, so that their latencies overlap.
  void emit_early_loads() {
    for (const Axes& line : lines()) {
      std::vector<ValueId> firsts;
      for (const auto& [id, vector] : schedule_.loop.loads) {
        if (!program_[id].operands.empty() || schedule_.line_of(program_.variance(id)) != line) continue;
        const auto [entry, fresh] = early_.try_emplace({program_[id].buffer, vector.index, vector.count}, id);
        if (!fresh) continue;
        firsts.push_back(id);
        code_.line("Vector<Stored<$>, $> early$[$];", printer_.stored_type(program_[id].buffer), vector.count, id,
                   schedule_.thread_steps(line));
      }
      open_line(line);
      for (const ValueId id : firsts)
        code_.line("if (kOnlyPrefetches) prefetch($); else early$[j] = $;", vector_address(id), id, load_vector(id));
      code_.close();
    }
  }

  std::string access(ValueId id) {
    const Instruction& load = program_[id];
    const auto found = schedule_.loop.loads.find(id);
    if (found == schedule_.loop.loads.end()) return access_or_check(printer_, id, has_wgmma_);
    const VectorLoad& vector = found->second;
    const auto early = early_.find({load.buffer, vector.index, vector.count});
    const bool is_early =
        early != early_.end() && load.operands.empty() && schedule_.line_of(load.index.axes()) == line_;
    return fill_in("widen<$>($.at[$])", printer_.stored_type(load.buffer),
                   is_early ? fill_in("early$[j]", early->second) : load_vector(id),
                   load.index.constant - vector.index.constant);
  }

  void emit_reductions(const std::vector<ValueId>& totals, const std::function<void()>& define_terms) {
    open_line(line_ = program_[totals[0]].over);
    define_terms();
    for (const ValueId id : totals)
      code_.line("$ = where(is_inside, $, $);", Printer::name(id), printer_.with_term(id), Printer::name(id));
    code_.close();
    for (const ValueId id : totals)
      code_.line("$ = team.reduce($, $);", Printer::name(id), Printer::name(id), printer_.combiner(id));
  }

  void emit_stores(const Axes& line) {
    const auto is_along_line = [&](const Store& store) { return schedule_.line_of(store.over) == line; };
    const auto is_term = [&](ValueId id) { return !schedule_.line_of(program_.variance(id)).empty(); };
    IdSet needed;
    for (const Store& store : program_.stores) {
      if (is_along_line(store)) needed.insert(store.value);
    }
    for (auto id = needed.rbegin(); id != needed.rend(); ++id) {
      if (is_term(*id)) needed.insert(program_[*id].operands.begin(), program_[*id].operands.end());
    }

    open_line(line_ = line);
    for (const ValueId id : needed) {
      if (is_term(id)) printer_.define(code_, id, [&](ValueId value) { return access(value); });
    }
    for (int first = 0; first < length(program_.stores);) {
      const std::span stores = std::span(program_.stores).subspan(first, stores_in_vector(lowering_, program_, first));
      first += length(stores);
      if (!is_along_line(stores[0])) continue;
      code_.line("if (is_inside && place < rows) store_vector($, $);", address_of(printer_, stores[0]),
                 vector_to_store(printer_, stores));
    }
    code_.close();
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const RowSchedule& schedule_;
  const LoopStage& stage_;
  const Program& program_;
  bool has_wgmma_;
  std::map<VectorKey, ValueId> early_;  // the load that each array of vectors is named after
  Axes line_;                           // of the loop that is being printed
};

}  // namespace

Launch emit_rows(const Lowering& lowering, const RowSchedule& schedule, const Settings& settings) {
  Launch launch;
  Printer printer(schedule.program(), lowering, launch.parameters, Printer::coordinates_of(schedule.loop.stage));
  Code body;
  RowEmitter(body, printer, lowering, schedule, false).emit();
  open_loop_kernel(body, schedule.threads);
  body.line("run_rows<false>(p, blockIdx.x, {int(threadIdx.x), 0});");
  body.close();

  Code source;
  source.include("targets/cuda/kernel/row_team.cuh");
  append_kernel(source, lowering, settings, printer, body);
  launch.description = "by rows";
  launch.source = source.text();
  launch.blocks = schedule.items();
  launch.threads = schedule.threads;
  launch.local_bytes = schedule.shared_bytes();
  return launch;
}

void emit_prologue(Code& code, Printer& stage_printer, const Lowering& lowering, const Prologue& prologue,
                   const Tiling& tiling) {
  const RowSchedule& rows = prologue.rows;
  Printer printer(rows.program(), lowering, stage_printer.parameters(), Printer::coordinates_of(rows.loop.stage),
                  "prologue_");
  RowEmitter(code, printer, lowering, rows, tiling.architecture->mma == Mma::Wgmma).emit();
  printer.parameters().add_count("prologue_items", rows.items());
  code.line("FN u64* prologue_arrivals(const Parameters& p) { return $; }", printer.address(prologue.arrivals, {}));
}

}  // namespace postlude::codegen::cuda
