#include <array>
#include <utility>

#include "backends/cuda/emit.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace ir;
using namespace lowering;

// Resident values are register arrays, indexed by a thread's own r, g and c. Loads read at coordinates clamped into
// the matrix and need no guard; padding is kept out of reductions and stores by `*_inside`.
class EpilogueEmitter {
 public:
  EpilogueEmitter(Code& code, Printer& printer, const Schedule& schedule)
      : code_(code),
        printer_(printer),
        program_(printer.program()),
        schedule_(schedule),
        tiling_(schedule.tiling),
        accesses_(schedule.accesses) {}

  void emit() {
    code_.open("struct Epilogue");
    emit_fetch_vectors();
    if (tiling_.hopper()) emit_staged_loads();
    code_.open("FN void run(const Parameters& p, const Tile& tile, Staging& staging, const Accumulators& sums)");
    for (int i = 0; i < length(schedule_.sweeps); ++i) emit_sweep(schedule_.sweeps[i], accesses_.streams[i]);
    code_.close();
    code_.close(";");
  }

 private:
  static constexpr std::string_view kIndices = "rgc";
  static constexpr std::array<std::string_view, 3> kCounts = {"kRows", "kGroups", "kColumns"};

  Axes axes_of(ValueId id) const { return plan::tile_variance(program_, id); }
  std::string_view type_of_load(ValueId id) const { return printer_.stored_type(program_[id].buffer); }
  std::string limit(Axis axis) { return fill_in("int($)", printer_.extent(axis)); }

  // M is left to run time, so rows are always checked.
  bool is_ragged(Axis axis) const {
    return axis == kRow ||
           program_.extents[axis] % (axis == kGroup ? tiling_.groups : tiling_.width * tiling_.across) != 0;
  }

  static std::string subscripts(const Axes& axes) {
    return join(axes, "", [](Axis axis) { return fill_in("[$]", kIndices[axis]); });
  }
  static std::string bounds(const Axes& axes) {
    return join(axes, "", [](Axis axis) { return fill_in("[$]", kCounts.at(axis)); });
  }
  std::string element(ValueId id) const { return fill_in("resident$$", id, subscripts(axes_of(id))); }

  void open_loops(const Axes& axes) {
    code_.open("");
    for (const Axis axis : axes)
      code_.open("UNROLL for (int $ = 0; $ < $; ++$)", kIndices[axis], kIndices[axis], kCounts.at(axis),
                 kIndices[axis]);
  }

  void for_each_element(ValueId id, const std::string& statement) {
    const auto loop = [](Axis axis) {
      return fill_in("UNROLL for (int $ = 0; $ < $; ++$) ", kIndices[axis], kIndices[axis], kCounts.at(axis),
                     kIndices[axis]);
    };
    code_.line("$$", join(axes_of(id), "", loop), statement);
  }

  std::string clamped(Axis axis, const std::string& coordinate, int margin = 1) {
    return is_ragged(axis) ? fill_in("min($, $ - $)", coordinate, limit(axis), margin) : coordinate;
  }

  void declare_coordinates(const Axes& axes) {
    for (const Axis axis : axes) {
      const std::string exact = std::array{"tile.row_of(r)", "tile.group + g", "tile.column_of(c)"}.at(axis);
      code_.line("const int $ = $;", printer_.coordinate(axis), clamped(axis, exact));
      if (is_ragged(axis)) code_.line("const bool $_inside = $ < $;", printer_.coordinate(axis), exact, limit(axis));
    }
  }

  std::vector<std::string> inside(const Axes& axes) const {
    std::vector<std::string> conditions;
    for (const Axis axis : axes) {
      if (is_ragged(axis)) conditions.push_back(printer_.coordinate(axis) + "_inside");
    }
    return conditions;
  }

  void declare_patch() {
    code_.line("const Patch patch(index);");
    code_.line("const int g = patch.g;");
  }

  void declare_patch_corner() {
    code_.line(
        "const int row = tile.row + patch.slab * kSlabStride, group = tile.group + g, column = tile.column + "
        "patch.first_column;");
  }

  void open_fragment_loop(int step = 1) {
    code_.open("$ for (int e = 0; e < kFragment; e += $)", schedule_.unrolled ? "UNROLL" : "ROLLED", step);
    code_.line("const int r = patch.r(e), c = patch.c(e);");
    declare_coordinates(kTileAxes);
  }

  void emit_fetch_vectors() {
    for (const auto& entry : accesses_.row_vectors)
      code_.line("RowVector<$> vector$;", type_of_load(entry.first), entry.first);
    for (const ValueId id : accesses_.early_loads)
      code_.line("Stored<$> early$$;", type_of_load(id), id, bounds(axes_of(id)));
    code_.open("FN void fetch_vectors(const Parameters& p, const Tile& tile)");
    for (const auto& [id, stream] : accesses_.row_vectors) {
      code_.open("vector$.fetch(tile, [&](int any_group, int first)", id);
      code_.line("const int group = $;", clamped(kGroup, "any_group"));
      code_.line("const auto at = [&](int column) { return $; };", address_of(printer_, id));
      if (stream.intrinsic == Intrinsic::Pairs) {
        code_.line("return Pair<$>::at(at($));", type_of_load(id), clamped(kColumn, "first", 2));
      } else {
        code_.line("return Pair<$>::of_stored(*at($), *at($));", type_of_load(id), clamped(kColumn, "first"),
                   clamped(kColumn, "first + 1"));
      }
      code_.close(");");
    }
    for (const ValueId id : accesses_.early_loads) {
      const int depth = code_.depth();
      open_loops(axes_of(id));
      declare_coordinates(axes_of(id));
      code_.line("early$$ = *($);", id, subscripts(axes_of(id)), address_of(printer_, id));
      code_.close_to(depth);
    }
    code_.close();
  }

  // Calls `emit(offset in the slot, map, corner)` for each box of a patch.
  template <class Emit>
  void for_each_box(const Stream& stream, Emit emit) {
    const std::string map = printer_.parameters().add_tensor_map(text_of("map", map_count_++), stream.window);
    const int columns = static_cast<int>(stream.window.dimensions[0].box);
    for (int first = 0; first < tiling_.strip; first += columns) {
      emit(stream.offset + stream.patch_bytes(tiling_) / tiling_.strip * first, map,
           corner_of(printer_, stream.window, first));
    }
  }

  void emit_staged_loads() {
    std::vector<Stream> staged;
    int bytes = 0;
    for (const SweepStreams& streams : accesses_.streams) {
      for (const auto& [id, stream] : streams.loads) {
        if (stream.is_staged()) bytes += staged.emplace_back(stream).patch_bytes(tiling_);
      }
    }
    code_.open("FN static auto fetcher(const Parameters& p, const Tile& tile, const Staging& staging)");
    code_.open("return [&](int index, bool to_slot)");
    if (!staged.empty()) {
      declare_patch();
      declare_patch_corner();
      code_.line("if (to_slot) staging.filled(index).arrive_expecting($);", bytes);
    }
    for (const Stream& stream : staged) {
      for_each_box(stream, [&](int offset, const std::string& map, const std::string& corner) {
        code_.line("to_slot ? tma_load(staging.slot(index) + $, $, $, staging.filled(index)) : tma_prefetch($, $);",
                   offset, map, corner, map, corner);
      });
    }
    code_.close(";");
    code_.close();
    code_.open("FN void start_loads(const Parameters& p, const Tile& tile, const Staging& staging)");
    if (!staged.empty()) code_.line("staging.start_loads(fetcher(p, tile, staging));");
    code_.close();
  }

  std::string access(ValueId id, const plan::Sweep& sweep, const SweepStreams& streams) {
    if (program_[id].opcode == Opcode::Accumulator) return fill_in("part$[e]", program_[id].index.constant);
    if (accesses_.early_loads.contains(id))
      return fill_in("widen<$>(early$$)", type_of_load(id), id, subscripts(axes_of(id)));
    if (is_patch_sweep(sweep) && accesses_.row_vectors.contains(id)) return fill_in("vector$[e]", id);
    const auto stream = streams.loads.find(id);
    if (stream == streams.loads.end() || stream->second.intrinsic == Intrinsic::Elements)
      return access_element(printer_, id);
    if (stream->second.is_staged()) return fill_in("staged$[e]", id);
    // Both elements of a pair spell the same load, which the compiler makes once.
    return fill_in("Pair<$>::at($ + $)[e % 2]", type_of_load(id), address_of(printer_, id, {kColumn}),
                   clamped(kColumn, "tile.column_of(c & ~1)", 2));
  }

  // The x of 1 + erf(x). That needs erf only to an absolute error, which is much cheaper than a relative one.
  std::optional<ValueId> erf_plus_one(ValueId id, const plan::Sweep& sweep) const {
    const auto applies = [&](ValueId value, Op op) {
      return program_[value].opcode == Opcode::Apply && program_[value].op == op;
    };
    for (int side = 0; side < 2 && applies(id, Op::Add); ++side) {
      const ValueId erf = program_[id].operands[side];
      const Instruction& other = program_[program_[id].operands[1 - side]];
      const bool adds_one = other.opcode == Opcode::Constant && other.value == Scalar::of_real(1);
      if (adds_one && applies(erf, Op::Erf) && contains(sweep.values, erf)) return program_[erf].operands[0];
    }
    return std::nullopt;
  }

  void emit_point(const plan::Sweep& sweep, const SweepStreams& streams) {
    for (const ValueId id : sweep.inputs)
      code_.line("const $ $ = $;", printer_.type(id), Printer::name(id), element(id));
    for (const ValueId id : sweep.values) {
      if (const std::optional<ValueId> x = erf_plus_one(id, sweep)) {
        code_.line("const $ $ = one_plus_erf($);", printer_.type(id), Printer::name(id), Printer::name(*x));
      } else {
        printer_.define(code_, id, [&](ValueId value) { return access(value, sweep, streams); });
      }
    }
    for (const ValueId id : sweep.kept) code_.line("$ = $;", element(id), Printer::name(id));
    for (const ValueId id : sweep.reductions) {
      const std::vector<std::string> conditions = inside(program_[id].over);
      const std::string term = Printer::name(program_[id].operands[0]);
      code_.line("$$ = $;", conditions.empty() ? "" : fill_in("if ($) ", join(conditions, " && ")), element(id),
                 printer_.combine(id, element(id), term));
    }
  }

  // Where a sweep lacks rows or columns, several lanes hold the same value and the first of them stores it.
  std::string store_guard(const Axes& domain, const std::string& when) {
    std::vector<std::string> conditions = inside(domain);
    if (!domain.contains(kColumn)) conditions.emplace_back("(lane() & kColumnLanes) == 0");
    if (!domain.contains(kRow))
      conditions.push_back(fill_in("(lane() & kRowLanes) == 0 && tile.row_slot < $", printer_.extent(kRowSlot)));
    if (!when.empty()) conditions.push_back(when);
    return join(conditions, " && ");
  }

  void emit_store(const Store& store, const std::string& guard, const std::string& value) {
    code_.line("if ($) *($) = narrow<$>($);", guard, printer_.address(store.buffer, store.address),
               printer_.stored_type(store.buffer), value);
  }

  std::string staged_patch(const Stream& stream) const {
    return fill_in("StagedPatch<$>{staging.slot(index) + $}", type_name(stream.window.dtype), stream.offset);
  }

  // Few patches hold the column that a row picks, so the search through a fragment sits behind a branch.
  void open_pick_guard(const Instruction& test) {
    if (test.opcode != Opcode::Apply || test.op != Op::Eq) return;
    const Instruction& position = program_[test.operands[0]];
    const ValueId wanted = test.operands[1];
    if (position.opcode != Opcode::Iota || position.index.terms != Affine::of(kColumn).terms ||
        axes_of(wanted).contains(kColumn) || program_[wanted].opcode == Opcode::Constant) {
      return;
    }
    code_.open("");
    declare_patch_corner();
    code_.line("const auto holds = [&](int r) { return u64($ - ($)) < kStrip; };", element(wanted),
               printer_.position(position.index));
    code_.open("if (holds(2 * patch.slab) || holds(2 * patch.slab + 1))");
  }

  void emit_exchange(ValueId id) {
    if (!schedule_.mailbox || !schedule_.mailbox->boxes.contains(id)) return;
    const std::string box = printer_.address(schedule_.mailbox->buffer, schedule_.mailbox->boxes.at(id));
    code_.line(
        "if (tile.row < $) exchange(resident$, $, tile.column_slot, p.column_tiles, $, [](auto x, auto y) { return $; "
        "});",
        limit(kRow), id, box, printer_.identity(id), printer_.combine(id, "x", "y"));
  }

  void emit_direct_store(const Store& store, const Stream& stream, int number) {
    const bool pairs = stream.intrinsic == Intrinsic::Pairs;
    const int depth = code_.depth();
    if (store.when) open_pick_guard(program_[*store.when]);
    open_fragment_loop(pairs ? 2 : 1);
    if (pairs) {
      code_.line("if ($) Pair<$>::of(out$[e], out$[e + 1]).put($);", store_guard(kTileAxes, ""),
                 printer_.stored_type(store.buffer), number, number, printer_.address(store.buffer, store.address));
    } else {
      emit_store(store, store_guard(kTileAxes, store.when ? fill_in("when$[e]", number) : ""),
                 fill_in("out$[e]", number));
    }
    code_.close_to(depth);
  }

  void emit_copy_out(const Store& store, const Stream& stream) {
    const auto& dimensions = stream.window.dimensions;
    const bool down_columns = stream.intrinsic == Intrinsic::StagedElements && dimensions[1].extent > 1 &&
                              std::abs(dimensions[1].stride) < std::abs(dimensions[0].stride);
    const std::string unit = stream.intrinsic == Intrinsic::StagedVectors
                                 ? "uint4"
                                 : fill_in("Stored<$>", printer_.stored_type(store.buffer));
    const std::string corner = printer_.address(store.buffer, store.address);
    code_.line("if (group < $) $.copy_out<$, $>($, $, $, $ - row, $ - column);", limit(kGroup), staged_patch(stream),
               unit, down_columns ? "true" : "false", corner, printer_.stride(store.buffer, store.address, kRow),
               printer_.stride(store.buffer, store.address, kColumn), limit(kRow), limit(kColumn));
  }

  void emit_patch_stores(const plan::Sweep& sweep, const SweepStreams& streams, bool loads_staged) {
    bool stores_staged = false;
    for (int i = 0; i < length(sweep.stores); ++i) {
      if (!streams.stores[i].is_staged()) {
        emit_direct_store(sweep.stores[i], streams.stores[i], i);
        continue;
      }
      if (!std::exchange(stores_staged, true) && loads_staged) code_.line("__syncwarp();");
      code_.line("$.write(out$);", staged_patch(streams.stores[i]), i);
    }
    if (!stores_staged && !loads_staged) return;
    declare_patch_corner();
    for (int i = 0; i < length(sweep.stores); ++i) {
      if (!streams.stores[i].is_staged() || streams.stores[i].intrinsic == Intrinsic::TmaStore) continue;
      code_.line("__syncwarp();");
      emit_copy_out(sweep.stores[i], streams.stores[i]);
    }
    if (!tiling_.hopper()) return;
    code_.open("const auto store = [&]");
    for (const Stream& stream : streams.stores) {
      if (stream.intrinsic != Intrinsic::TmaStore) continue;
      for_each_box(stream, [&](int offset, const std::string& map, const std::string& corner) {
        code_.line("tma_store(staging.slot(index) + $, $, $);", offset, map, corner);
      });
    }
    code_.close(";");
    code_.line("staging.close<$>(index, store, fetcher(p, tile, staging));", loads_staged ? "true" : "false");
  }

  // All of a patch is loaded before any of it is stored, so a result may overwrite an argument.
  void emit_patches(const plan::Sweep& sweep, const SweepStreams& streams) {
    code_.open("UNROLL for (int index = 0; index < kPatches; ++index)");
    declare_patch();
    for (const ValueId id : sweep.values) {
      const int64_t part = program_[id].index.constant;
      if (program_[id].opcode == Opcode::Accumulator)
        code_.line("const auto part$ = fragment_of(sums, $, patch);", part, part);
      if (accesses_.row_vectors.contains(id)) code_.line("vector$.prepare(patch);", id);
    }
    bool loads_staged = false;
    for (const auto& [id, stream] : streams.loads) {
      if (!stream.is_staged()) continue;
      if (!std::exchange(loads_staged, true)) code_.line("staging.open<true>(index);");
      code_.line("const auto staged$ = $.read();", id, staged_patch(stream));
    }
    if (!loads_staged && std::ranges::any_of(streams.stores, &Stream::is_staged))
      code_.line("staging.open<false>(index);");
    for (int i = 0; i < length(sweep.stores); ++i) {
      code_.line("Fragment<$> out$;", printer_.type(sweep.stores[i].value), i);
      if (sweep.stores[i].when) code_.line("Fragment<bool> when$;", i);
    }
    open_fragment_loop();
    emit_point(sweep, streams);
    for (int i = 0; i < length(sweep.stores); ++i) {
      code_.line("out$[e] = $;", i, Printer::name(sweep.stores[i].value));
      if (const std::optional<ValueId> when = sweep.stores[i].when)
        code_.line("when$[e] = $;", i, Printer::name(*when));
    }
    code_.close();
    emit_patch_stores(sweep, streams, loads_staged);
    code_.close();
  }

  // Whether a reduction over rows is only ever stored, by a sweep that does nothing else. No lane then needs it all.
  bool is_scattered(ValueId id) const {
    const auto only_stores = [&](const plan::Sweep& sweep) {
      const auto over_rows = [&](ValueId input) {
        return program_[input].over == Axes{kRow} && axes_of(input) == sweep.domain && reader_count(input) == 1;
      };
      return contains(sweep.inputs, id) && sweep.values.empty() && sweep.reductions.empty() &&
             std::ranges::all_of(sweep.inputs, over_rows);
    };
    return tiling_.width % 32 == 0 && axes_of(id) == Axes{kGroup, kColumn} &&
           std::ranges::any_of(schedule_.sweeps, only_stores);
  }

  int64_t reader_count(ValueId id) const {
    return std::ranges::count_if(schedule_.sweeps,
                                 [&](const plan::Sweep& sweep) { return contains(sweep.inputs, id); });
  }

  void emit_scattered_stores(const plan::Sweep& sweep) {
    code_.open("UNROLL for (int g = 0; g < kGroups; ++g) UNROLL for (int first = 0; first < kColumns; first += 8)");
    code_.line("const int c = first + lane() / 4;");
    declare_coordinates(sweep.domain);
    for (const ValueId id : sweep.inputs) {
      code_.line("scatter_across_rows(&resident$[g][first], [](auto x, auto y) { return $; });", id,
                 printer_.combine(id, "x", "y"));
    }
    std::vector<std::string> conditions = inside(sweep.domain);
    conditions.push_back("tile.row_slot < " + printer_.extent(kRowSlot));
    for (const Store& store : sweep.stores)
      emit_store(store, join(conditions, " && "), fill_in("resident$[g][first]", store.value));
    code_.close();
  }

  void emit_sweep(const plan::Sweep& sweep, const SweepStreams& streams) {
    for (const auto* values : {&sweep.kept, &sweep.reductions}) {
      for (const ValueId id : *values) code_.line("$ resident$$;", printer_.type(id), id, bounds(axes_of(id)));
    }
    for (const ValueId id : sweep.reductions)
      for_each_element(id, fill_in("$ = $;", element(id), printer_.identity(id)));
    if (is_patch_sweep(sweep)) {
      emit_patches(sweep, streams);
    } else if (std::ranges::any_of(sweep.inputs, [&](ValueId id) { return is_scattered(id); })) {
      emit_scattered_stores(sweep);
    } else {
      const int depth = code_.depth();
      open_loops(sweep.domain);
      declare_coordinates(sweep.domain);
      emit_point(sweep, streams);
      for (const Store& store : sweep.stores) {
        emit_store(store, store_guard(sweep.domain, store.when ? Printer::name(*store.when) : ""),
                   Printer::name(store.value));
      }
      code_.close_to(depth);
    }
    for (const ValueId id : sweep.reductions) {
      if (is_scattered(id)) continue;
      const Axes& over = program_[id].over;
      for_each_element(id,
                       fill_in("$ = across_lanes<$ | $>($, [](auto x, auto y) { return $; });", element(id),
                               over.contains(kRow) ? "kRowLanes" : "0", over.contains(kColumn) ? "kColumnLanes" : "0",
                               element(id), printer_.combine(id, "x", "y")));
    }
    for (const ValueId id : sweep.reductions) emit_exchange(id);
  }

  Code& code_;
  Printer& printer_;
  const Program& program_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  const Accesses& accesses_;
  int map_count_ = 0;
};

}  // namespace

void emit_epilogue(Code& code, Printer& printer, const Schedule& schedule) {
  EpilogueEmitter(code, printer, schedule).emit();
}

}  // namespace postlude::backends::cuda
