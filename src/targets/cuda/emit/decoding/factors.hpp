#pragma once

#include <deque>

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

/// Prints the code that fills a warp's tables of one operand's factors. It runs where `p`, `tile`, `warp` and `first_k`
/// are in scope.
class FactorEmitter {
 public:
  /// `locate` declares the stage's own coordinates, such as `column`, of the warp's line number `place`.
  FactorEmitter(Code& code, Printer& stage_printer, const lowering::Lowering& lowering,
                const lowering::Operand& operand, const Tiling& tiling, std::string name, std::string locate);

  /// For tables with staged loads, where in shared memory the block of the entry at `place` starts.
  std::function<std::string(const FactorTable&)> block_address;

  /// Declares the registers that `emit_fetch` loads into, and that `emit_store` computes the table's entries from.
  void emit_members(const FactorTable& table);
  void emit_fetch(const FactorTable& table);
  void emit_prefetch(const FactorTable& table);
  void emit_store(const FactorTable& table);

 private:
  bool is_vector(const FactorTable& table, ir::ValueId load) const {
    return table.has_vectors && varies_along_k(decoding_, load);
  }
  std::string fetched(const FactorTable& table, ir::ValueId load) const;
  void open_entries(const FactorTable& table);
  std::string read_staged(const FactorTable& table, ir::ValueId id) const;
  std::string access(ir::ValueId id);

  Code& code_;
  Printer& stage_printer_;
  const lowering::Operand& operand_;
  const lowering::Decoding& decoding_;
  const Tiling& tiling_;
  std::string name_;
  std::string locate_;
  Printer printer_;
};

/// Prints the members of a struct that fill several operands' tables:
/// - `prepare` fills those that are the same all along K;
/// - `fetch_factors` starts the loads for the others, at a stretch of K;
/// - `prefetch_factors` asks L2 for what those will load over a range of K;
/// - `store_factors` fills them from those loads, and from the stage of the ring at `stage`.
class FactorEmitters {
 public:
  void add(FactorEmitter emitter, std::vector<const FactorTable*> tables) {
    operands_.emplace_back(std::move(emitter), std::move(tables));
  }
  /// `while_loading` prints what else `prepare` does.
  void emit(Code& code, const std::function<void()>& while_loading);

 private:
  void for_each_table(bool varies_along_k, void (FactorEmitter::*emit)(const FactorTable&));

  std::deque<std::pair<FactorEmitter, std::vector<const FactorTable*>>> operands_;
};

/// Declares `group` and `column` for column `place` of a part of the tile. Both are clamped into the matrix.
std::string locate_column(Printer& printer, const std::string& place);

}  // namespace postlude::codegen::cuda
