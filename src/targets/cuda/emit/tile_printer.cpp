#include "targets/cuda/emit/tile_printer.hpp"

#include <array>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr std::string_view kIndices = "rgc";
constexpr std::array<std::string_view, 3> kCounts = {"kRows", "Config::kGroups", "kColumns"};

}  // namespace

Axes TilePrinter::axes_of(ValueId id) const { return tile_variance(program_, id); }

std::string_view TilePrinter::type_of_load(ValueId id) const { return printer_.stored_type(program_[id].buffer); }

std::string TilePrinter::limit(Axis axis) {
  return axis == kRow && schedule_.grouped_rows ? "tile.end_row" : fill_in("int($)", printer_.extent(axis));
}

// M is left to run time, so rows are always checked.
bool TilePrinter::is_ragged(Axis axis) const {
  return axis == kRow ||
         program_.extents[axis] % (axis == kGroup ? tiling_.groups : tiling_.width * tiling_.tiles_along_n()) != 0;
}

std::string TilePrinter::subscripts(const Axes& axes) {
  return join(axes, "", [](Axis axis) { return fill_in("[$]", kIndices[axis]); });
}

std::string TilePrinter::bounds(const Axes& axes) {
  return join(axes, "", [](Axis axis) { return fill_in("[$]", kCounts.at(axis)); });
}

std::string TilePrinter::element(ValueId id) const { return fill_in("resident$$", id, subscripts(axes_of(id))); }

void TilePrinter::open_loops(const Axes& axes) {
  code_.open("");
  for (const Axis axis : axes)
    code_.open("UNROLL for (int $ = 0; $ < $; ++$)", kIndices[axis], kIndices[axis], kCounts.at(axis), kIndices[axis]);
}

void TilePrinter::for_each_element(ValueId id, const std::string& statement) {
  const auto loop = [](Axis axis) {
    return fill_in("UNROLL for (int $ = 0; $ < $; ++$) ", kIndices[axis], kIndices[axis], kCounts.at(axis),
                   kIndices[axis]);
  };
  code_.line("$$", join(axes_of(id), "", loop), statement);
}

std::string TilePrinter::clamped(Axis axis, const std::string& coordinate, int margin) {
  return is_ragged(axis) ? fill_in("min($, $ - $)", coordinate, limit(axis), margin) : coordinate;
}

void TilePrinter::declare_coordinates(const Axes& axes) {
  for (const Axis axis : axes) {
    const std::string exact = std::array{"tile.row_of(r)", "tile.group + g", "tile.column_of(c)"}.at(axis);
    code_.line("const int $ = $;", printer_.coordinate(axis), clamped(axis, exact));
    if (is_ragged(axis)) code_.line("const bool $_inside = $ < $;", printer_.coordinate(axis), exact, limit(axis));
  }
}

std::vector<std::string> TilePrinter::inside(const Axes& axes) const {
  std::vector<std::string> conditions;
  for (const Axis axis : axes) {
    if (is_ragged(axis)) conditions.push_back(printer_.coordinate(axis) + "_inside");
  }
  return conditions;
}

void TilePrinter::declare_subtile() {
  code_.line("const Subtile subtile(index);");
  code_.line("const int g = subtile.g;");
}

void TilePrinter::declare_subtile_corner() {
  code_.line(
      "const int row = tile.row + subtile.mma_tile * Config::kMmaRows, group = tile.group + g, column = tile.column + "
      "subtile.first_column;");
}

void TilePrinter::open_fragment_loop(int step) {
  code_.open("$ for (int e = 0; e < kFragment; e += $)", schedule_.unrolled ? "UNROLL" : "ROLLED", step);
  code_.line("const int r = subtile.r(e), c = subtile.c(e);");
  declare_coordinates(kTileAxes);
}

// A value that does not vary along rows, or along columns, is held by several lanes. Only the first of them stores it.
std::string TilePrinter::store_guard(const Axes& domain, const std::string& when) {
  std::vector<std::string> conditions = inside(domain);
  if (!domain.contains(kColumn)) conditions.emplace_back("(lane() & kColumnLanes) == 0");
  if (!domain.contains(kRow))
    conditions.push_back(fill_in("(lane() & kRowLanes) == 0 && tile.row_slot < $", printer_.extent(kRowSlot)));
  if (!when.empty()) conditions.push_back(when);
  return join(conditions, " && ");
}

void TilePrinter::emit_store(const Store& store, const std::string& guard, const std::string& value) {
  code_.line("if ($) *($) = narrow<$>($);", guard, address_of(printer_, store), printer_.stored_type(store.buffer),
             value);
}

std::string TilePrinter::staged_subtile(const Stream& stream) const {
  return fill_in("StagedSubtile<$>{staging.slot(step) + $}", type_name(stream.descriptor.dtype), stream.offset);
}

}  // namespace postlude::codegen::cuda
