#include "targets/cuda/emit/decoding/factors.hpp"

#include <array>

#include "codegen/digit_names.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

std::string locate_column(Printer& printer, const std::string& place) {
  return fill_in(
      "const int group = min(tile.group + int(($) / Config::kWidth), int($) - 1);\n"
      "const int column = min(tile.column + int(($) % Config::kWidth), int($) - 1);",
      place, printer.extent(kGroup), place, printer.extent(kColumn));
}

FactorEmitter::FactorEmitter(Code& code, Printer& stage_printer, const Lowering& lowering, const Operand& operand,
                             const Tiling& tiling, std::string name, std::string locate)
    : code_(code),
      stage_printer_(stage_printer),
      operand_(operand),
      decoding_(*operand.decoding),
      tiling_(tiling),
      name_(std::move(name)),
      locate_(std::move(locate)),
      printer_(decoding_.factors, lowering, stage_printer.parameters(), digit_names(decoding_), name_ + "_") {}

std::string FactorEmitter::fetched(const FactorTable& table, ValueId load) const {
  return text_of(name_, "_", table.offset, "_fetched", load);
}

void FactorEmitter::emit_members(const FactorTable& table) {
  for (const ValueId id : early_loads(decoding_, table)) {
    const std::string_view type = printer_.stored_type(decoding_.factors[id].buffer);
    if (is_vector(table, id)) {
      code_.line("Whole<$ * sizeof(Stored<$>)> $;", table.entries_per_lane(), type, fetched(table, id));
    } else {
      code_.line("Stored<$> $[$];", type, fetched(table, id), table.entries_per_lane());
    }
  }
}

// Opens the loop over a lane's entries. Those past the end of K are clamped, which is harmless, as A is zero there.
void FactorEmitter::open_entries(const FactorTable& table) {
  const int count = table.has_vectors ? table.entries_per_lane() : 1;
  code_.open("UNROLL for (int i = 0; i < $; ++i)", table.entries_per_lane());
  code_.line("const FactorEntry<$, $, $, $> entry(i);", table.lines, table.ks, table.k_first, count);
  code_.line("const u32 place = entry.line * $;\n$", table.line_run, locate_);
  code_.line("const u32 k = min(first_k + (entry.k - i % $) * $, u32(p.k - $)) + i % $ * $, line = $, matrix = $;",
             count, table.k_run, table.has_vectors ? count * table.k_run : 1, count, table.k_run,
             stage_printer_.line_of(decoding_.buffer, decoding_.line_in(operand_.address)),
             stage_printer_.position(decoding_.matrix_in(operand_.address)));
  for (const auto& [axis, digit] : decoding_.digits) {
    code_.line("const u32 $ = $ / $$;", printer_.coordinate(axis),
               std::array{"k", "line", "matrix"}.at(static_cast<std::size_t>(digit.coordinate)), digit.step,
               digit.wraps ? text_of(" % ", decoding_.factors.extents[axis]) : "");
  }
}

std::string FactorEmitter::access(ValueId id) {
  return access_or_check(printer_, id, tiling_.architecture->mma == Mma::Wgmma);
}

std::string FactorEmitter::read_staged(const FactorTable& table, ValueId id) const {
  const std::string address = text_of(block_address(table), " + ", table.staged_loads.at(id));
  const std::string_view type = type_name(decoding_.stored_dtype);
  return fill_in("widen<$>(shared_at<Stored<$>>($))", type, type, address);
}

void FactorEmitter::emit_fetch(const FactorTable& table) {
  const std::vector<ValueId> loads = early_loads(decoding_, table);
  std::set<ValueId> needed;
  for (const ValueId id : loads) needed.merge(decoding_.factors.cone(id));
  if (needed.empty()) return;
  open_entries(table);
  for (const ValueId id : needed) {
    if (contains(loads, id) && is_vector(table, id)) {
      code_.line("if (i == 0) $ = load_whole<$>($);", fetched(table, id), table.entries_per_lane(),
                 address_of(printer_, id));
    } else if (contains(loads, id)) {
      code_.line("$[i] = *($);", fetched(table, id), address_of(printer_, id));
    } else {
      printer_.define(code_, id, [&](ValueId value) { return access(value); });
    }
  }
  code_.close();
}

// Along a dense line, one request covers as many stretches as share a sector.
void FactorEmitter::emit_prefetch(const FactorTable& table) {
  constexpr int kSectorBytes = 32;
  for (const ValueId load : early_loads(decoding_, table)) {
    const int bytes = table.ks * bytes_of(printer_.buffer(decoding_.factors[load].buffer).dtype);
    const int stretches = table.k_first ? std::max(1, kSectorBytes / bytes) : 1;
    code_.open("ROLLED for (u32 first_k = start; first_k < end; first_k += $)", stretches * table.ks * table.k_run);
    open_entries(table);
    for (const ValueId id : decoding_.factors.cone(load)) {
      if (id != load) printer_.define(code_, id, [&](ValueId value) { return access(value); });
    }
    code_.line("$prefetch($);", table.has_vectors ? "if (i == 0) " : "", address_of(printer_, load));
    code_.close();
    code_.close();
  }
}

void FactorEmitter::emit_store(const FactorTable& table) {
  const std::vector<ValueId> loads = early_loads(decoding_, table);
  open_entries(table);
  for (const ValueId id : decoding_.factors.cone(table.factor.value)) {
    printer_.define(code_, id, [&](ValueId value) {
      if (table.staged_loads.contains(value)) return read_staged(table, value);
      if (!contains(loads, value)) return access(value);
      const std::string_view type = printer_.stored_type(decoding_.factors[value].buffer);
      if (!is_vector(table, value)) return fill_in("widen<$>($[i])", type, fetched(table, value));
      return fill_in("widen<$>(reinterpret<Vector<Stored<$>, $>>($).at[i])", type, type, table.entries_per_lane(),
                     fetched(table, value));
    });
  }
  std::string value = Printer::name(table.factor.value);
  if (table.addend != 0) value = fill_in("($ + $F)", value, real_to_string(table.addend));
  if (table.multiplier != 1) value = fill_in("$ * $F", value, real_to_string(table.multiplier));
  code_.line("const u32 at = factor_tables_of(warp) + $ + entry.line * $ + entry.k * $;", table.offset, table.pitch(),
             table.entry_bytes());
  if (table.form == FactorTable::Form::Split) {
    code_.line("store_split_factor(at, at + $, $);", table.table_bytes(), value);
  } else {
    code_.line("store_factor<$>(at, $);", table.form == FactorTable::Form::Float ? "f32" : "Config::Operand", value);
  }
  code_.close();
}

void FactorEmitters::for_each_table(bool varies_along_k, void (FactorEmitter::*emit)(const FactorTable&)) {
  for (auto& [emitter, tables] : operands_) {
    for (const FactorTable* table : tables) {
      if (table->varies_along_k() == varies_along_k) (emitter.*emit)(*table);
    }
  }
}

void FactorEmitters::emit(Code& code, const std::function<void()>& while_loading) {
  for (const bool varies : {false, true}) for_each_table(varies, &FactorEmitter::emit_members);
  const auto store = [&](bool varies) {
    if (!operands_.empty()) code.line("__syncwarp();");
    for_each_table(varies, &FactorEmitter::emit_store);
    if (!operands_.empty()) code.line("__syncwarp();");
    code.close();
  };
  code.open("FN void prepare(const Parameters& p, const Tile& tile, int warp, u32 first_k = 0)");
  for_each_table(false, &FactorEmitter::emit_fetch);
  while_loading();
  store(false);
  code.open("FN void fetch_factors(const Parameters& p, const Tile& tile, int warp, u32 first_k)");
  for_each_table(true, &FactorEmitter::emit_fetch);
  code.close();
  code.open("FN static void prefetch_factors(const Parameters& p, const Tile& tile, int warp, u32 start, u32 end)");
  for_each_table(true, &FactorEmitter::emit_prefetch);
  code.close();
  code.open("FN void store_factors(const Parameters& p, const Tile& tile, int warp, u32 first_k, u32 stage = 0)");
  store(true);
}

}  // namespace postlude::codegen::cuda
