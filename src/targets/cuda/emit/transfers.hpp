#pragma once

#include "targets/cuda/emit/tile_printer.hpp"

namespace postlude::codegen::cuda {

/// Prints the code that moves an epilogue's arguments and results, by the intrinsics that `Accesses` chose.
class TransferEmitter : public TilePrinter {
 public:
  using TilePrinter::TilePrinter;

  void emit_fetch_vectors();
  void emit_staged_loads();
  void emit_subtile_stores(const EpiloguePass& pass, const PassStreams& streams);

 private:
  using EmitBox = std::function<void(int offset, const std::string& map, const std::string& corner)>;

  void for_each_box(const Stream& stream, const EmitBox& emit);
  bool emit_gather(const ir::Store& store, int number);
  void emit_direct_store(const ir::Store& store, const Stream& stream, int number);
  void emit_indexed_copy_out(const ir::Store& store, const Stream& stream, int number);
  void emit_copy_out(const ir::Store& store, const Stream& stream);

  int map_count_ = 0;
};

}  // namespace postlude::codegen::cuda
