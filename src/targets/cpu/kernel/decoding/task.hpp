#pragma once

// What a generated kernel tells its mainloop about a B that is decoded from bit fields.
//
// The lanes of a vector run along K or along B's columns, whichever is closer together in memory. A *position* counts
// along that coordinate, and a *row* along the other. A *cell* is a run of positions that share their factors, which
// are the offset, the scale and the bias.

#include "targets/cpu/kernel/task.hpp"

struct DecodingTask;
struct Weight;

/// Asks for the factors of the cells [first_cell, end_cell) of some rows. `first_cell` is a multiple of kLanes.
struct FactorRequest {
  i64 first_row, row_step, rows;
  i64 first_cell, end_cell;
  f32* factors;  // as [row][factor][`pitch` cells]
  i64 pitch;
};

/// The matrix that one part of a tile reads.
struct Weight {
  const u8* fields;
  i64 period_bytes, row_period_bytes;  // from one repeat of the pattern of fields to the next
  i64 positions;                       // in each row
  i64 matrix, first_column;            // the tile's place in the whole weight
  f32 table[16];                       // a shorter table is repeated to fill this
  void (*compute_factors)(const DecodingTask& task, const Weight& weight, const FactorRequest& request);
};

/// `Task::b` is unused, and B's strides count columns of the weight.
struct DecodingTask : Task {
  Weight weights[4];
  i64 only_part;           // where each part has a mainloop of its own, the one that this task is for
  void* decoding_scratch;  // kDecodingScratchBytes
};

/// For parts that are packed in different ways. Each becomes a task of its own, and the epilogue runs after them all.
template <class Tile>
FN void multiply_parts_in_turn(const Tile& tile, Mainloop mainloop) {
  Tile part = tile;
  part.parts = 1;
  part.keeps_b = false;
  part.epilogue = [](const Task&, i64, i64, const Sum*) {};
  for (part.only_part = 0; part.only_part < tile.parts; ++part.only_part, part.sums += tile.groups * tile.width) {
    part.weights[0] = tile.weights[part.only_part];
    *part.last_packed = {};  // the last part's copy of A may have K in another order
    mainloop(part);
  }
  tile.epilogue(tile, 0, tile.rows, tile.sums);
}
