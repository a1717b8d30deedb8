#pragma once

// A thread packs a block of B into its L2 cache and streams A past it, a strip of kTileRows rows at a time. Each strip
// of sums is still in cache when the epilogue reads it. The generator defines kPackA, kPackB and kPackedRows, and
// first includes a register tile (vector_tile.hpp or matrix_tile.hpp) and a way to pack B (pack_b.hpp, from here or
// from decoding/).

#include "targets/cpu/kernel/block.hpp"
#include "targets/cpu/kernel/lookahead.hpp"

/// Packs kPackedRows rows at a time, when the first of their strips is asked for.
template <Packing kMethod>
FN Strip strip_of_a(const Task& task, const Block& block, i64 row) {
  const BoxOfA a = box_of_a(task);
  const i64 rows = task.rows - row;
  if constexpr (kMethod == Packing::in_place)
    return {[&](i64 r) ALWAYS_INLINE { return a.at(row + r, block.k0); }, rows, block.k_extent};
  Word* const packed = static_cast<Word*>(task.packed_a);
  const i64 vectors = pieces_in(block.k_extent, kKPerVector);
  const i64 pitch = (vectors | 1) * kLanes;  // odd, to spread rows over the cache's sets
  if (row % kPackedRows == 0) {
    const auto place = [=](i64 r, i64 vector) ALWAYS_INLINE { return packed + place_in_a(r, vector, pitch); };
    const BoxOfA stored = a.part(row, block.k0, clamped(task.a_stored_rows - row, kPackedRows),
                                 clamped(task.a_stored_k - block.k0, block.k_extent));
    pack_rows<kMethod>(place, stored);
    // Padding is packed as zeros and multiplied like the rest, so that an infinity in B gives NaN, as in plain code.
    const i64 stored_vectors = pieces_in(stored.k_extent, kKPerVector);
    const i64 packed_rows = least(kPackedRows, rows);
    ROLLED for (i64 r = stored_vectors < vectors ? 0 : stored.lines; r < packed_rows; ++r) {
      ROLLED for (i64 vector = r < stored.lines ? stored_vectors : 0; vector < vectors; ++vector)
          store_whole(place(r, vector), V<Word>(0));
    }
  }
  return {packed + row % kPackedRows * pitch, pitch, rows, block.steps()};
}

/// Queues prefetches for the rows of A that will be packed next. The strips that are packed together share that work.
FN void look_ahead_in_a(Lookahead& ahead, const Task& task, const Block& block, i64 row, bool more_blocks) {
  constexpr i64 kBytes = sizeof(ElementOfA);
  i64 next = row - row % kPackedRows + kPackedRows, k0 = block.k0;
  // After the last block come the next task's rows, unless only its own table will say where they are.
  if (next >= task.rows)
    next = more_blocks ? 0 : task.rows, k0 = k0 + block.k_extent < task.k_extent ? k0 + block.k_extent : 0;
  if constexpr (kPackA == Packing::transpose) {
    const i64 share = pieces_in(block.k_extent, kPackedRows / kTileRows);
    const i64 k = k0 + row % kPackedRows / kTileRows * share;
    const BoxOfA a =
        box_of_a(task).part(next, k, kPackedRows, kGatherA == Gather::k ? clamped(task.k_extent - k, share) : share);
    ahead.add(a.origin, a.k_stride * kBytes, a.k_extent, a.lines * kBytes, a.offsets);
  } else if constexpr (kPackA != Packing::elements) {
    const i64 rows = kGatherA == Gather::lines ? least(kTileRows, task.rows - next) : kTileRows;
    const BoxOfA a = box_of_a(task).part(next, k0, rows, block.k_extent);
    ahead.add(a.origin, a.line_stride * kBytes, a.lines, a.k_extent * kBytes, a.offsets);
  }
}

FN void look_ahead_in_streams(Lookahead& ahead, const Task& task, i64 row, i64 rows) {
  for (const Stream* stream = task.streams; stream < task.streams + task.stream_count; ++stream) {
    const char* const origin = static_cast<const char*>(stream->origin) + row * stream->row_stride;
    const i64 bytes = stream->run_bytes;
    const bool joined = stream->group_stride == bytes;
    for (i64 group = 0; group < (joined ? 1 : task.groups); ++group)
      ahead.add(origin + group * stream->group_stride, stream->row_stride, rows, joined ? bytes * task.groups : bytes);
  }
}

template <int kVectors = kTileVectors, class... Arguments>
FN void multiply_columns(i64 columns, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (columns < kVectors * kLanes) return multiply_columns<kVectors - 1>(columns, arguments...);
  }
  multiply<kVectors>(arguments...);
}

static void multiply_block(const Task& task, const Block& block, const Word* packed, bool only, bool last) {
  Lookahead ahead;
  for (i64 row = 0; row < task.rows; row += kTileRows) {
    const Strip strip = strip_of_a<kPackA>(task, block, row);
    const i64 rows = least(kTileRows, task.rows - row);
    Sum* const sums = task.sums + (only && !task.whole_panel ? 0 : row * task.pitch);
    ahead.clear();
    look_ahead_in_a(ahead, task, block, row, !last);
    if (last) look_ahead_in_streams(ahead, task, row, rows);
    if (!only)
      ahead.add(sums + kTileRows * task.pitch + block.first, task.pitch * sizeof(Sum), kTileRows,
                block.count * sizeof(Sum));
    ahead.share(pieces_in(block.count, kTileColumns), strip.steps / kStepsPerPrefetch);
    const Word* panel = packed;
    for (i64 j = 0; j < block.count; j += kTileColumns, panel += block.panel_words())
      multiply_columns(block.count - j, strip, panel, sums + block.first + j, task.pitch, block.k0 > 0 || task.adds,
                       ahead.take());
    if (last && !task.whole_panel) task.epilogue(task, row, rows, sums);
  }
}

extern "C" void mainloop(const Task& task) {
  [[maybe_unused]] const TileUnit unit;
  const i64 columns = task.parts * task.groups * task.width;
  const PackedBlock wanted = identity_of_b(task);
  const bool already_packed = task.keeps_b && __builtin_memcmp(task.last_packed, &wanted, sizeof wanted) == 0;
  *task.last_packed = wanted;
  Word* packed = static_cast<Word*>(task.packed_b);
  for (i64 first = 0; first < columns; first += task.block_columns) {
    for (i64 k0 = 0; k0 < task.k_extent; k0 += task.block_k) {
      const Block block{first, least(task.block_columns, columns - first), k0, least(task.block_k, task.k_extent - k0)};
      if (!already_packed) pack_b(task, block, packed);
      const bool last = first + block.count == columns && k0 + block.k_extent == task.k_extent;
      const bool only = last && first == 0 && k0 == 0 && !task.adds && task.accumulators == 1;
      multiply_block(task, block, packed, only, last);
      if (task.keeps_b) packed += pieces_in(block.count, kTileColumns) * block.panel_words();
    }
  }
  if (task.whole_panel) task.epilogue(task, 0, task.rows, task.sums);
}
