#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

using namespace ir;

void append_kernel(Code& source, const lowering::Lowering& lowering, const Settings& settings, const Printer& printer,
                   const Code& body) {
  source.include(allows_fast_math(lowering, settings) ? "targets/cuda/kernel/fast_math.cuh"
                                                      : "targets/cuda/kernel/math.cuh");
  printer.append_kernel(source, body);
}

void open_loop_kernel(Code& body, int threads, std::optional<int> resident_blocks) {
  body.open("extern \"C\" __global__ void __launch_bounds__($) postlude(const __grid_constant__ Parameters p)",
            resident_blocks ? text_of(threads, ", ", *resident_blocks) : text_of(threads));
  body.line("wait_for_previous_kernel();\nlet_next_kernel_start();");
}

std::string address_of(Printer& printer, ValueId load, const Axes& except) {
  return address_at(printer, load, printer.program()[load].index, except);
}

std::string address_at(Printer& printer, ValueId load, const Affine& index, const Axes& except) {
  const Instruction& instruction = printer.program()[load];
  std::string address = printer.address(instruction.buffer, index, except);
  for (const ValueId offset : instruction.operands) address += " + " + Printer::name(offset);
  return address;
}

std::string address_of(Printer& printer, const Store& store) {
  return printer.address(store.buffer, store.address) + (store.offset ? " + " + Printer::name(*store.offset) : "");
}

std::string access_element(Printer& printer, ValueId id) {
  const Instruction& instruction = printer.program()[id];
  if (instruction.opcode == Opcode::Iota) return printer.position(instruction.index);
  return fill_in("load<$>($)", printer.stored_type(instruction.buffer), address_of(printer, id));
}

std::string check_element(Printer& printer, ValueId id, const std::vector<std::string>& inside, bool has_wgmma) {
  const Instruction& check = printer.program()[id];
  std::string holds = Printer::name(check.operands[1]);
  if (check.fault == Fault::Divisor) return holds;  // PyTorch lets a GPU divide by zero
  const std::string counts = inside.empty() ? "true" : join(inside, " && ");
  if (!has_wgmma) return fill_in("check($, $, \"postlude: $\")", holds, counts, name_of(check.fault));
  return fill_in("check($, $, $, $, $)", holds, counts, printer.parameters().fault_record(),
                 static_cast<int>(check.fault), Printer::name(check.operands[0]));
}

std::string access_or_check(Printer& printer, ValueId id, bool has_wgmma) {
  return printer.program()[id].opcode == Opcode::Check ? check_element(printer, id, {}, has_wgmma)
                                                       : access_element(printer, id);
}

std::string vector_to_store(const Printer& printer, std::span<const Store> stores) {
  return fill_in("narrow_all<$>({$})", printer.stored_type(stores[0].buffer),
                 join(stores, ", ", [](const Store& store) { return Printer::name(store.value); }));
}

std::string corner_of(const Printer& printer, const CopyDescriptor& descriptor, int columns_further) {
  const auto coordinate = [&](const CopyDescriptor::Dimension& dimension) -> std::string {
    if (dimension.axis == kAxisK) return "k";
    if (dimension.axis == kAxisKStart) return "k_start";
    const bool moved = dimension.axis == lowering::kColumn && columns_further > 0;
    return moved ? fill_in("column + $", columns_further) : printer.coordinate(dimension.axis);
  };
  return "{" + join(descriptor.dimensions, ", ", coordinate) + "}";
}

}  // namespace postlude::codegen::cuda
