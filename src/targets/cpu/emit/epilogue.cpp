#include <limits>

#include "codegen/epilogue_passes.hpp"
#include "targets/cpu/emit/emit.hpp"
#include "targets/cpu/emit/top_k.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

// Each run of this many columns is summed apart and then added in, so that a long row loses little to rounding.
constexpr int kRunColumns = 512;
// With more passes than this, each is a function of its own, so that compiling takes time in proportion to them.
constexpr int kMaxInlinedPasses = 16;

std::vector<EpiloguePass> passes_of(const Program& program) {
  return schedule_passes(program, std::numeric_limits<int>::max());
}

// Which passes depend on a reduction over the tile's rows, and so must wait for the last of them.
std::vector<bool> wait_for_rows(const Program& program, const std::vector<EpiloguePass>& passes) {
  std::vector<bool> waits;
  IdSet late;
  for (const EpiloguePass& pass : passes) {
    waits.push_back(std::ranges::any_of(pass.inputs, [&](ValueId id) { return late.contains(id); }));
    if (waits.back()) late.insert(pass.kept.begin(), pass.kept.end());
    for (const ValueId id : pass.reductions) {
      if (waits.back() || program[id].over.contains(kRow)) late.insert(id);
    }
  }
  return waits;
}

// Resident values are arrays of whole vectors in scratch memory. One that is the same in every column holds its
// value in every lane.
class EpilogueEmitter {
 public:
  EpilogueEmitter(Code& code, Printer& printer, const Blocking& blocking, const Interleaving& interleaving,
                  ScratchLayout& scratch)
      : code_(code),
        printer_(printer),
        program_(printer.program()),
        blocking_(blocking),
        interleaving_(interleaving),
        scratch_(scratch) {}

  void emit() {
    code_.open("static void epilogue(const Task& task, i64 first_row, i64 rows, const Sum* sums)");
    code_.line("// Copies, so that the compiler knows that no store changes them.");
    code_.line("Tile tile = static_cast<const Tile&>(task);");
    if (const int period = interleaving_.period(); period > 1)
      code_.line("tile.columns /= $, tile.width /= $;", period, period);
    code_.line("const Parameters p = *tile.parameters;");
    code_.line("const i64 vectors = tile.width / kLanes;");
    code_.line("const bool last_strip = first_row + rows == tile.rows;");
    const std::vector<EpiloguePass> passes = passes_of(program_);
    const std::vector<bool> waits = wait_for_rows(program_, passes);
    const bool apart = length(passes) > kMaxInlinedPasses;
    for (int i = 0; i < length(passes); ++i) {
      code_.open(apart ? "[](const Tile& tile, const Parameters& p, i64 first_row, i64 rows, const Sum* sums, i64 "
                         "vectors, bool last_strip) NEVER_INLINE"
                       : "");
      emit_pass(passes[i], waits[i]);
      code_.close(apart ? "(tile, p, first_row, rows, sums, vectors, last_strip);" : "");
    }
    code_.close();
  }

 private:
  bool varies(ValueId id, Axis axis) const { return program_.variance(id).contains(axis); }

  std::string element(ValueId id) const {
    std::string index = varies(id, kRow) ? "r" : "0";
    if (varies(id, kGroup)) index = fill_in("($ * tile.groups + g)", index);
    if (varies(id, kColumn)) index = fill_in("$ * vectors + u64(c) / kLanes", index);
    return fill_in("resident$[$]", id, index);
  }

  // Runs `statement` on each element of a resident value. A reduction over rows accumulates across strips, so for one
  // of those it runs only where the condition `strip` holds, which selects the first or the last strip.
  void for_each_element(ValueId id, std::string_view strip, const std::string& statement) {
    code_.line("$for (i64 i = 0; i < $ * $ * $; ++i) $",
               program_[id].over.contains(kRow) ? fill_in("if ($) ", strip) : "", varies(id, kRow) ? "rows" : "1",
               varies(id, kGroup) ? "tile.groups" : "1", varies(id, kColumn) ? "vectors" : "1", statement);
  }

  void allocate(ValueId id) {
    const Size vectors = (varies(id, kRow) ? blocking_.epilogue_rows() : 1) *
                         (varies(id, kGroup) ? blocking_.groups : 1) *
                         (varies(id, kColumn) ? blocking_.width / blocking_.method.lanes : 1);
    const DType lane = program_[id].type == DType::Bool ? blocking_.method.real : program_[id].type;
    const Size offset = scratch_.take(vectors * blocking_.method.lanes * bytes_of(lane));
    offsets_[id] = printer_.parameters().add_integer(text_of("resident", id), offset);
    declare(id);
  }

  void declare(ValueId id) {
    code_.line("auto* const resident$ = reinterpret_cast<$*>(scratch + $);", id, printer_.type(id), offsets_.at(id));
  }

  void read_inputs(const EpiloguePass& pass, bool along_columns) {
    for (const ValueId id : pass.inputs) {
      if (varies(id, kColumn) == along_columns)
        printer_.declare(code_, id,
                         is_in_sums(id) ? sums_of(static_cast<int>(program_[id].index.constant.value())) : element(id));
    }
  }

  std::string sums_of(int part) const {
    const int period = interleaving_.period();
    if (period == 1) return fill_in("load<Sum>(sums + r * tile.pitch + ($ * tile.groups + g) * tile.width + c)", part);
    return fill_in("load_turn<$, $>(sums + r * tile.pitch + (g * tile.width + c) * $)", period,
                   interleaving_.turn_of(part), period);
  }

  // A list of the sums themselves reads them where they lie.
  bool is_in_sums(ValueId id) const {
    return program_[id].opcode == Opcode::Accumulator && interleaving_.period() == 1;
  }

  std::string row_of(ValueId id) const {
    if (!is_in_sums(id)) return fill_in("resident$ + (r * tile.groups + g) * vectors", id);
    return fill_in("reinterpret_cast<const V<Sum>*>(sums + r * tile.pitch + ($ * tile.groups + g) * tile.width)",
                   program_[id].index.constant);
  }

  void emit_point(const EpiloguePass& pass) {
    const std::optional<Axis> lane_axis = pass.domain.contains(kColumn) ? std::optional(kColumn) : std::nullopt;
    const auto access = [&](ValueId id) {
      return program_[id].opcode == Opcode::Accumulator ? sums_of(static_cast<int>(program_[id].index.constant.value()))
                                                        : access_lanes(printer_, id, lane_axis);
    };
    for (const ValueId id : pass.values) {
      if (program_[id].is_list()) {
        emit_list(code_, printer_, id, row_of(program_[id].operands[0]));
      } else {
        printer_.define(code_, id, access);
      }
    }
    for (const ValueId id : pass.kept) {
      if (!is_in_sums(id)) code_.line("$ = $;", element(id), Printer::name(id));
    }
    for (const ValueId id : pass.reductions) {
      const std::string term = Printer::name(program_[id].operands[0]);
      const bool in_lanes = program_[id].over.contains(kColumn);
      const std::string total = in_lanes ? text_of("run", id) : element(id);
      code_.line(
          "$ = $;", total,
          printer_.combine(id, total, in_lanes ? fill_in("masked($, count, $)", term, printer_.identity(id)) : term));
    }
    for (const Store& store : pass.stores) {
      if (!program_[store.value].is_list()) store_lanes(code_, printer_, store, lane_axis);
    }
  }

  void emit_columns(const EpiloguePass& pass, const std::vector<ValueId>& in_lanes) {
    code_.open("for (i64 first = 0; first < tile.columns; first += $)", kRunColumns);
    for (const ValueId id : in_lanes) code_.line("$ run$ = $;", printer_.type(id), id, printer_.identity(id));
    code_.open("for_each_vector(first, least(first + $, tile.columns), [&](i64 c, int count) ALWAYS_INLINE",
               kRunColumns);
    code_.line("const i64 column = tile.column + c;");
    read_inputs(pass, true);
    emit_point(pass);
    code_.close(");");
    for (const ValueId id : in_lanes)
      code_.line("$ = $;", element(id), printer_.combine(id, element(id), text_of("run", id)));
    code_.close();
  }

  void emit_pass(const EpiloguePass& pass, bool waits) {
    std::vector<ValueId> in_lanes;
    code_.line("char* const scratch = tile.scratch;");
    for (const ValueId id : pass.inputs) declare(id);
    for (const ValueId id : pass.kept) allocate(id);
    for (const ValueId id : pass.reductions) allocate(id);
    const int depth = code_.depth();
    if (waits) code_.open("if (last_strip)");
    for (const ValueId id : pass.reductions) {
      for_each_element(id, "first_row == 0", fill_in("resident$[i] = $;", id, printer_.identity(id)));
      if (program_[id].over.contains(kColumn)) in_lanes.push_back(id);
    }
    code_.open("for (i64 r = 0; r < $; ++r)", pass.domain.contains(kRow) ? "rows" : "1");
    code_.open("for (i64 g = 0; g < $; ++g)", pass.domain.contains(kGroup) ? "tile.groups" : "1");
    code_.line("const i64 row = tile.row + first_row + r, group = tile.group + g;");
    read_inputs(pass, false);
    if (pass.domain.contains(kColumn)) {
      emit_columns(pass, in_lanes);
    } else {
      emit_point(pass);
    }
    code_.close();
    code_.close();
    for (const ValueId id : in_lanes) {
      for_each_element(id, "last_strip",
                       fill_in("resident$[i] = across_lanes(resident$[i], $);", id, id, printer_.combiner(id)));
    }
    code_.close_to(depth);
  }

  Code& code_;
  Printer& printer_;
  const Program& program_;
  const Blocking& blocking_;
  const Interleaving& interleaving_;
  ScratchLayout& scratch_;
  std::map<ValueId, std::string> offsets_;  // of resident values, in scratch memory
};

}  // namespace

bool needs_whole_panel(const Program& program) {
  const std::vector<EpiloguePass> passes = passes_of(program);
  const std::vector<bool> waits = wait_for_rows(program, passes);
  for (int i = 0; i < length(passes); ++i) {
    if (waits[i] && passes[i].domain.contains(kRow)) return true;
  }
  return false;
}

void emit_epilogue(Code& code, Printer& printer, const Blocking& blocking, const Interleaving& interleaving,
                   ScratchLayout& scratch) {
  EpilogueEmitter(code, printer, blocking, interleaving, scratch).emit();
}

}  // namespace postlude::codegen::cpu
