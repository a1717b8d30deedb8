#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {

using namespace ir;

Code begin_source(DType real, int lanes) {
  Code source;
  source.include("codegen/kernel/types.hpp");
  source.line("using Real = $;", type_name(real));
  source.line("constexpr int kLanes = $;", lanes);
  return source;
}

std::string finish_source(Code source, Printer& printer, const Code& body) {
  source.include("targets/cpu/kernel/math.hpp");
  printer.append_kernel(source, body);
  return source.text();
}

std::optional<Axis> open_lane_loops(Code& code, Printer& printer, const std::vector<Axis>& axes) {
  std::string count = "1";
  for (const Axis axis : axes) {
    const std::string& counter = printer.coordinate(axis);
    const std::string extent = printer.extent(axis);
    code.open("for (i64 $ = 0; $ < $; $ += $)", counter, counter, extent, counter,
              axis == axes.back() ? "kLanes" : "1");
    count = fill_in("least(kLanes, $ - $)", extent, counter);
  }
  code.line("const int count = $;", count);
  return axes.empty() ? std::nullopt : std::optional(axes.back());
}

std::string access_lanes(Printer& printer, ValueId id, std::optional<Axis> lane_axis) {
  const Instruction& instruction = printer.program()[id];
  const Affine& index = instruction.index;
  if (instruction.opcode == Opcode::Iota) {
    const std::string first = printer.position(index);
    return fill_in("iota($, $)", first, lane_axis ? printer.step(index, *lane_axis) : "0");
  }
  if (instruction.opcode == Opcode::Check) {
    return fill_in("check($, $, scratch + $, $)", join(instruction.operands, ", ", Printer::name),
                   lane_axis ? "count" : "1", kFaultRecordOffset, static_cast<int>(instruction.fault));
  }
  const std::string_view type = printer.stored_type(instruction.buffer);
  std::string address = printer.address(instruction.buffer, index);
  const std::string lanes = lane_axis ? printer.stride(instruction.buffer, index, *lane_axis) + ", count" : "0";
  for (const ValueId offset : instruction.operands) {
    if (lane_axis && printer.program().variance(offset).contains(*lane_axis)) {
      return fill_in("gather<$>($, $, $)", type, address, lanes, Printer::name(offset));
    }
    address += fill_in(" + $[0]", Printer::name(offset));
  }
  return fill_in("load<$>($, $)", type, address, lanes);
}

void store_lanes(Code& code, Printer& printer, const Store& store, std::optional<Axis> lane_axis) {
  const std::string address = printer.address(store.buffer, store.address);
  const std::string lanes = lane_axis ? printer.stride(store.buffer, store.address, *lane_axis) + ", count" : "0, 1";
  if (store.offset) {
    const std::string_view type = printer.stored_type(store.buffer);
    const std::string value = Printer::name(store.value);
    const std::string when = Printer::name(store.when.value());
    const std::string offset = Printer::name(*store.offset);
    const Program& program = printer.program();
    if (lane_axis && (program.variance(*store.offset) | program.variance(*store.when)).contains(*lane_axis)) {
      code.line("scatter<$>($, $, $, $, $);", type, address, lanes, value, when, offset);
    } else {
      code.line("if ($[0] != 0) store<$>($ + $[0], $, $);", when, type, address, offset, lanes, value);
    }
    return;
  }
  code.line("store$<$>($, $, $$);", store.when ? "_when" : "", printer.stored_type(store.buffer), address, lanes,
            Printer::name(store.value), store.when ? ", " + Printer::name(*store.when) : "");
}

std::vector<std::pair<std::string, Size>> stride_fields(const lowering::Operand& a, const lowering::Operand& b) {
  return {{"a_row_stride", a.address[lowering::kRow]},
          {"a_k_stride", a.k_stride},
          {"b_group_stride", b.address[lowering::kGroup]},
          {"b_column_stride", b.address[lowering::kColumn]},
          {"b_k_stride", b.k_stride}};
}

}  // namespace postlude::codegen::cpu
