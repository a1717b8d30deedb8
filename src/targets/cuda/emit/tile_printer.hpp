#pragma once

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

/// The base of the epilogue's emitters, which names a thread's elements. Resident values are register arrays,
/// indexed by its own r, g and c. Loads read at coordinates clamped into the matrix and need no guard; padding is kept
/// out of reductions and stores by `*_inside`.
class TilePrinter {
 public:
  TilePrinter(Code& code, Printer& printer, const Schedule& schedule)
      : code_(code),
        printer_(printer),
        program_(printer.program()),
        schedule_(schedule),
        tiling_(schedule.tiling),
        accesses_(schedule.accesses) {}

 protected:
  ir::Axes axes_of(ir::ValueId id) const;
  std::string_view type_of_load(ir::ValueId id) const;
  std::string limit(ir::Axis axis);
  bool is_ragged(ir::Axis axis) const;
  static std::string subscripts(const ir::Axes& axes);
  static std::string bounds(const ir::Axes& axes);
  std::string element(ir::ValueId id) const;
  void open_loops(const ir::Axes& axes);
  void for_each_element(ir::ValueId id, const std::string& statement);
  std::string clamped(ir::Axis axis, const std::string& coordinate, int margin = 1);
  void declare_coordinates(const ir::Axes& axes);
  std::vector<std::string> inside(const ir::Axes& axes) const;
  void declare_subtile();
  void declare_subtile_corner();
  void open_fragment_loop(int step = 1);
  std::string store_guard(const ir::Axes& domain, const std::string& when);
  void emit_store(const ir::Store& store, const std::string& guard, const std::string& value);
  std::string staged_subtile(const Stream& stream) const;

  Code& code_;
  Printer& printer_;
  const ir::Program& program_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  const Accesses& accesses_;
};

}  // namespace postlude::codegen::cuda
