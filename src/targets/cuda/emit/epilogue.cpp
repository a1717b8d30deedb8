#include "targets/cuda/emit/top_k.hpp"
#include "targets/cuda/emit/transfers.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

// Prints the epilogue, pass by pass.
class EpilogueEmitter : public TilePrinter {
 public:
  EpilogueEmitter(Code& code, Printer& printer, const ProductSchedule& chosen, bool fast)
      : TilePrinter(code, printer, chosen.schedule),
        transfers_(code, printer, chosen.schedule),
        lists_(code, printer, chosen.schedule),
        reduction_buffer_(chosen.reduction_buffer),
        fast_(fast) {}

  void emit() {
    code_.open("struct Epilogue");
    transfers_.emit_fetch_vectors();
    if (tiling_.architecture->has_tma) transfers_.emit_staged_loads();
    code_.open("FN void run(const Parameters& p, const Tile& tile, Staging& staging, const TileSums& sums)");
    for (int i = 0; i < length(schedule_.passes()); ++i) emit_pass(schedule_.passes()[i], accesses_.streams[i]);
    code_.close();
    code_.close(";");
  }

 private:
  std::string access(ValueId id, const EpiloguePass& pass, const PassStreams& streams) {
    if (program_[id].opcode == Opcode::Accumulator) return fill_in("part$[e]", program_[id].index.constant);
    if (program_[id].opcode == Opcode::Check)
      return check_element(printer_, id, inside(pass.domain), tiling_.architecture->mma == Mma::Wgmma);
    if (accesses_.early_loads.contains(id))
      return fill_in("widen<$>(early$$)", type_of_load(id), id, subscripts(axes_of(id)));
    if (is_subtile_pass(pass) && accesses_.row_vectors.contains(id)) return fill_in("vector$[e]", id);
    const auto stream = streams.loads.find(id);
    if (stream == streams.loads.end() || stream->second.intrinsic == Intrinsic::Elements)
      return access_element(printer_, id);
    if (stream->second.is_staged()) return fill_in("staged$[e]", id);
    // Both elements of a pair get the same expression, so the compiler issues one load.
    return fill_in("Pair<$>::at($ + $)[e % 2]", type_of_load(id), address_of(printer_, id, {kColumn}),
                   clamped(kColumn, "tile.column_of(c & ~1)", 2));
  }

  void emit_point(const EpiloguePass& pass, const PassStreams& streams) {
    for (const ValueId id : pass.inputs) {
      // A list reads its operand's whole row.
      if (pass.domain.contains(kColumn) || !axes_of(id).contains(kColumn)) printer_.declare(code_, id, element(id));
    }
    const FastForms forms = fast_ ? find_fast_forms(program_, pass) : FastForms{};
    for (const ValueId id : pass.values) {
      if (forms.expressions.contains(id)) {
        printer_.declare(code_, id, forms.expressions.at(id));
      } else if (program_[id].is_list()) {
        lists_.declare_list(id);
      } else if (!forms.unneeded.contains(id)) {
        printer_.define(code_, id, [&](ValueId value) { return access(value, pass, streams); });
      }
    }
    for (const ValueId id : pass.kept) code_.line("$ = $;", element(id), Printer::name(id));
    for (const ValueId id : pass.reductions) {
      const std::vector<std::string> conditions = inside(program_[id].over);
      const std::string term = Printer::name(program_[id].operands[0]);
      code_.line("$$ = $;", conditions.empty() ? "" : fill_in("if ($) ", join(conditions, " && ")), element(id),
                 printer_.combine(id, element(id), term));
    }
  }

  // Every partial result of a pass is published before any is waited for, so that their latencies overlap.
  void emit_cross_block_reductions(const EpiloguePass& pass) {
    if (!reduction_buffer_) return;
    for (const bool combines : {false, true}) {
      for (const auto& [id, place] : reduction_buffer_->addresses) {
        if (!contains(pass.reductions, id)) continue;
        const std::string rest = combines
                                     ? fill_in("p.column_tiles, $, $", printer_.identity(id), printer_.combiner(id))
                                     : "tile.column_slot";
        code_.line("if (tile.row < $) $<$>(resident$, $, $);", limit(kRow),
                   combines ? "combine_partials" : "publish_partial", printer_.type(id), id,
                   printer_.address(reduction_buffer_->buffer, place), rest);
      }
    }
  }

  // All of a subtile is loaded before any of it is stored, so a result may overwrite an argument.
  void emit_subtiles(const EpiloguePass& pass, const PassStreams& streams) {
    const int loaded = accesses_.loaded_subtiles;
    const bool reuses_loads = loaded < tiling_.subtiles();
    for (const auto& [id, stream] : streams.loads) {
      if (stream.is_staged() && reuses_loads) code_.line("Fragment<$> loaded$[$];", printer_.type(id), id, loaded);
    }
    code_.open("UNROLL for (int index = 0; index < kSubtiles; ++index)");
    declare_subtile();
    for (const ValueId id : pass.values) {
      const Size& part = program_[id].index.constant;
      if (program_[id].opcode == Opcode::Accumulator)
        code_.line("const auto part$ = fragment_of(sums, $, subtile);", part, part);
      if (accesses_.row_vectors.contains(id)) code_.line("vector$.prepare(subtile);", id);
    }
    if (streams.stages())
      code_.line("const int step = $ * kSubtiles + index;\nstaging.open(step);", streams.staged_index);
    for (const auto& [id, stream] : streams.loads) {
      if (stream.is_staged() && reuses_loads) {
        code_.line("if (g == 0) loaded$[index] = $.read();", id, staged_subtile(stream));
        code_.line("const auto staged$ = loaded$[index % $];", id, id, loaded);
      } else if (stream.is_staged()) {
        code_.line("const auto staged$ = $.read();", id, staged_subtile(stream));
      }
    }
    for (int i = 0; i < length(pass.stores); ++i) {
      code_.line("Fragment<$> out$;", printer_.type(pass.stores[i].value), i);
      if (pass.stores[i].when) code_.line("Fragment<bool> when$;", i);
      if (pass.stores[i].offset) code_.line("Fragment<i64> offset$;", i);
    }
    open_fragment_loop();
    emit_point(pass, streams);
    for (int i = 0; i < length(pass.stores); ++i) {
      code_.line("out$[e] = $;", i, Printer::name(pass.stores[i].value));
      if (const std::optional<ValueId> when = pass.stores[i].when) code_.line("when$[e] = $;", i, Printer::name(*when));
      if (const std::optional<ValueId> offset = pass.stores[i].offset)
        code_.line("offset$[e] = $;", i, Printer::name(*offset));
    }
    code_.close();
    transfers_.emit_subtile_stores(pass, streams);
    for (const EpiloguePass& later : schedule_.passes()) emit_scattered_stores(later, pass);
    code_.close();
  }

  // Whether a reduction over rows is only ever stored, by a pass that does nothing else. Each lane then needs only the
  // columns that it stores, so a reduce-scatter is enough.
  bool is_scattered(ValueId id) const {
    const auto only_stores = [&](const EpiloguePass& pass) {
      const auto over_rows = [&](ValueId input) {
        return program_[input].over == Axes{kRow} && axes_of(input) == pass.domain && reader_count(input) == 1;
      };
      return contains(pass.inputs, id) && pass.values.empty() && pass.reductions.empty() &&
             std::ranges::all_of(pass.inputs, over_rows);
    };
    return tiling_.width % 32 == 0 && axes_of(id) == Axes{kGroup, kColumn} &&
           std::ranges::any_of(schedule_.passes(), only_stores);
  }

  int64_t reader_count(ValueId id) const {
    return std::ranges::count_if(schedule_.passes(),
                                 [&](const EpiloguePass& pass) { return contains(pass.inputs, id); });
  }

  // Each 32 columns are finished as soon as their last subtile is, which frees their registers.
  void emit_scattered_stores(const EpiloguePass& storing, const EpiloguePass& reducing) {
    const auto is_ready = [&](ValueId id) { return contains(reducing.reductions, id) && is_scattered(id); };
    if (std::ranges::none_of(storing.inputs, is_ready)) return;
    code_.open(
        "UNROLL for (int first = subtile.first_column / 32 * 8; first < subtile.finished_columns() / 32 * 8; first += "
        "8)");
    code_.line("const int c = first + lane() / 4;");
    declare_coordinates(storing.domain);
    for (const ValueId id : storing.inputs) {
      code_.line("scatter_across_rows(&resident$[g][first], $);", id, printer_.combiner(id));
    }
    std::vector<std::string> conditions = inside(storing.domain);
    conditions.push_back("tile.row_slot < " + printer_.extent(kRowSlot));
    for (const Store& store : storing.stores)
      emit_store(store, join(conditions, " && "), fill_in("resident$[g][first]", store.value));
    code_.close();
  }

  void emit_pass(const EpiloguePass& pass, const PassStreams& streams) {
    for (const auto* values : {&pass.kept, &pass.reductions}) {
      for (const ValueId id : *values) code_.line("$ resident$$;", printer_.type(id), id, bounds(axes_of(id)));
    }
    for (const ValueId id : pass.reductions)
      for_each_element(id, fill_in("$ = $;", element(id), printer_.identity(id)));
    if (is_subtile_pass(pass)) {
      emit_subtiles(pass, streams);
    } else if (std::ranges::none_of(pass.inputs, [&](ValueId id) { return is_scattered(id); })) {
      const int depth = code_.depth();
      lists_.emit_lists(pass);
      open_loops(pass.domain);
      declare_coordinates(pass.domain);
      emit_point(pass, streams);
      for (const Store& store : pass.stores) {
        if (program_[store.value].is_list()) continue;
        emit_store(store, store_guard(pass.domain, store.when ? Printer::name(*store.when) : ""),
                   Printer::name(store.value));
      }
      code_.close_to(depth);
    }
    for (const ValueId id : pass.reductions) {
      if (is_scattered(id)) continue;
      const Axes& over = program_[id].over;
      for_each_element(id,
                       fill_in("$ = across_lanes<$ | $>($, $);", element(id), over.contains(kRow) ? "kRowLanes" : "0",
                               over.contains(kColumn) ? "kColumnLanes" : "0", element(id), printer_.combiner(id)));
    }
    emit_cross_block_reductions(pass);
  }

  TransferEmitter transfers_;
  ListEmitter lists_;
  const std::optional<ReductionBuffer>& reduction_buffer_;
  bool fast_;
};

}  // namespace

void emit_epilogue(Code& code, Printer& printer, const ProductSchedule& chosen, bool fast_math) {
  EpilogueEmitter(code, printer, chosen, fast_math).emit();
}

}  // namespace postlude::codegen::cuda
