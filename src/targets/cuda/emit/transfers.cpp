#include "targets/cuda/emit/transfers.hpp"

#include <utility>

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

void TransferEmitter::emit_fetch_vectors() {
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

void TransferEmitter::for_each_box(const Stream& stream, const EmitBox& emit) {
  const std::string map = printer_.parameters().add_tensor_map(text_of("map", map_count_++), stream.descriptor);
  const int columns = static_cast<int>(stream.descriptor.dimensions[0].box.value());
  for (int first = 0; first < tiling_.subtile_columns; first += columns) {
    emit(stream.offset + stream.subtile_bytes(tiling_) / tiling_.subtile_columns * first, map,
         corner_of(printer_, stream.descriptor, first));
  }
}

void TransferEmitter::emit_staged_loads() {
  code_.open("FN static auto fetcher(const Parameters& p, const Tile& tile, const Staging& staging)");
  code_.open("return [&](int step, bool to_slot)");
  IdSet fetched;  // by an earlier pass, so L2 has them
  for (const PassStreams& streams : accesses_.streams) {
    if (!streams.stages_loads()) continue;
    code_.open("if (const int index = step % kSubtiles; step / kSubtiles == $)", streams.staged_index);
    declare_subtile();
    declare_subtile_corner();
    int bytes = 0;
    for (const auto& [id, stream] : streams.loads) bytes += stream.is_staged() ? stream.subtile_bytes(tiling_) : 0;
    code_.line("if (to_slot) staging.filled(step).arrive_expecting($);", bytes);
    for (const auto& [id, stream] : streams.loads) {
      if (!stream.is_staged()) continue;
      const bool is_new = !fetched.contains(id);
      fetched.insert(id);
      for_each_box(stream, [&](int offset, const std::string& map, const std::string& corner) {
        code_.line("if (to_slot) tma_load(staging.slot(step) + $, $, $, staging.filled(step));", offset, map, corner);
        if (is_new) code_.line("if (!to_slot) tma_prefetch($, $);", map, corner);
      });
    }
    code_.close();
  }
  code_.close(";");
  code_.close();
  code_.open("FN void start_loads(const Parameters& p, const Tile& tile, const Staging& staging)");
  if (accesses_.loading_passes != 0) code_.line("staging.start_loads(fetcher(p, tile, staging));");
  code_.close();
}

// Prints a store of one gathered column of each row, if that is what `store` is. The lane that holds the column looks
// it up, which is cheaper than comparing every element's column with the index.
bool TransferEmitter::emit_gather(const Store& store, int number) {
  const Instruction& test = program_[*store.when];
  if (test.opcode != Opcode::Apply || test.op != Op::Eq) return false;
  const Instruction& position = program_[test.operands[0]];
  const ValueId wanted = test.operands[1];
  if (position.opcode != Opcode::Iota || position.index.terms != Affine::of(kColumn).terms ||
      axes_of(wanted).contains(kColumn) || program_[wanted].opcode == Opcode::Constant) {
    return false;
  }
  code_.open("UNROLL for (int r = 2 * subtile.mma_tile; r < 2 * subtile.mma_tile + 2; ++r)");
  declare_subtile_corner();
  code_.line("const u64 place = $ - ($);", element(wanted), printer_.position(position.index));
  code_.open("if (place < Config::kSubtileColumns && holds_column(place))");
  code_.line("const int e = element_at(r, place), c = subtile.c(e);");
  declare_coordinates(kTileAxes);
  emit_store(store, store_guard(kTileAxes, ""), fill_in("out$.select(e)", number));
  code_.close();
  code_.close();
  return true;
}

void TransferEmitter::emit_direct_store(const Store& store, const Stream& stream, int number) {
  if (store.when && !store.offset && emit_gather(store, number)) return;
  const bool pairs = stream.intrinsic == Intrinsic::Pairs;

  open_fragment_loop(pairs ? 2 : 1);
  if (store.offset) printer_.declare(code_, *store.offset, fill_in("offset$[e]", number));
  const std::string guard = store_guard(kTileAxes, store.when ? fill_in("when$[e]", number) : "");
  if (pairs) {
    code_.line("if ($) Pair<$>::of(out$[e], out$[e + 1]).put($);", guard, printer_.stored_type(store.buffer), number,
               number, address_of(printer_, store));
  } else {
    emit_store(store, guard, fill_in("out$[e]", number));
  }
  code_.close();
}

void TransferEmitter::emit_copy_out(const Store& store, const Stream& stream) {
  const auto& dimensions = stream.descriptor.dimensions;
  const bool down_columns = stream.intrinsic == Intrinsic::StagedElements && dimensions[1].extent > 1 &&
                            abs(dimensions[1].stride) < abs(dimensions[0].stride);
  const std::string unit =
      stream.intrinsic == Intrinsic::StagedVectors ? "uint4" : fill_in("Stored<$>", printer_.stored_type(store.buffer));
  const std::string corner = printer_.address(store.buffer, store.address);
  code_.line("if (group < $) $.copy_out<$, $>($, $, $, $ - row, $ - column);", limit(kGroup), staged_subtile(stream),
             unit, down_columns ? "true" : "false", corner, printer_.stride(store.buffer, store.address, kRow),
             printer_.stride(store.buffer, store.address, kColumn), limit(kRow), limit(kColumn));
}

// A lane copies from the two rows whose offsets it has worked out, which are those of its elements 0 and 2.
void TransferEmitter::emit_indexed_copy_out(const Store& store, const Stream& stream, int number) {
  code_.open("UNROLL for (int e = 0, place = lane() / 4; e <= 2; e += 2, place += 8)");
  const std::string corner = printer_.address(store.buffer, store.address);
  code_.line("if (group < $ && row + place < $ && when$[e])", limit(kGroup), limit(kRow), number);
  code_.line("  $.copy_row_out($ + place * i64($) + offset$[e], place, $ - column);", staged_subtile(stream), corner,
             printer_.stride(store.buffer, store.address, kRow), number, limit(kColumn));
  code_.close();
}

void TransferEmitter::emit_subtile_stores(const EpiloguePass& pass, const PassStreams& streams) {
  bool stores_staged = false;
  for (int i = 0; i < length(pass.stores); ++i) {
    if (!streams.stores[i].is_staged()) {
      emit_direct_store(pass.stores[i], streams.stores[i], i);
      continue;
    }
    if (!std::exchange(stores_staged, true) && streams.stages_loads()) code_.line("__syncwarp();");
    code_.line("$.write(out$);", staged_subtile(streams.stores[i]), i);
  }
  if (!streams.stages()) return;
  declare_subtile_corner();
  for (int i = 0; i < length(pass.stores); ++i) {
    if (!streams.stores[i].is_staged() || streams.stores[i].intrinsic == Intrinsic::TmaStore) continue;
    code_.line("__syncwarp();");
    pass.stores[i].offset ? emit_indexed_copy_out(pass.stores[i], streams.stores[i], i)
                          : emit_copy_out(pass.stores[i], streams.stores[i]);
  }
  if (!accesses_.uses_tma()) return;
  code_.open("const auto store = [&]");
  for (const Stream& stream : streams.stores) {
    if (stream.intrinsic != Intrinsic::TmaStore) continue;
    for_each_box(stream, [&](int offset, const std::string& map, const std::string& corner) {
      code_.line("tma_store(staging.slot(step) + $, $, $);", offset, map, corner);
    });
  }
  code_.close(";");
  code_.line("staging.close(step, store, fetcher(p, tile, staging));");
}

}  // namespace postlude::codegen::cuda
