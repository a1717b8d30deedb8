#include "export/cutlass/nodes.hpp"

#include <cmath>

#include "codegen/load_kinds.hpp"
#include "codegen/printer.hpp"

namespace postlude::exporting::cutlass {
namespace {

using namespace ir;
using namespace lowering;

std::string host_literal(Scalar value, DType type) {
  const double real = convert(value, type, DType::Float64).real();
  if (std::isnan(real)) return "NAN";
  if (std::isinf(real)) return real < 0 ? "-INFINITY" : "INFINITY";
  return is_floating(type) ? real_to_string(real) : text_of(value.integer(), "LL");
}

// Every edge of a tree carries float32. A bool is 0 or 1 there, and an integer only comes from a load or goes to a
// store.
class Maker {
 public:
  Maker(const ProductStage& stage, const Places& places, int architecture)
      : stage_(stage), program_(stage.program), places_(places), has_collective_(architecture >= 90) {}

  Nodes run() {
    for (const Store& store : program_.stores) {
      if (has_collective_ && store.unfinished.empty()) destination_ = &store;
    }
    for (const Store& store : program_.stores) node_for(stored_value(store));
    if (destination_ != nullptr) {
      const Store& store = *destination_;
      const int value = ready_for(store, node_for(store.value));
      made_.destination = {tile(store.buffer, store.address, made_.stored_bytes),
                           places_.matrix(store.buffer, store.address, store.address[kRow])};
      add({"Destination", "{}", {value}, name(store.buffer)});
    }
    return made_;
  }

 private:
  int add(Node node) {
    made_.nodes.push_back(std::move(node));
    return length(made_.nodes) - 1;
  }

  std::string name(BufferId buffer) const { return native::quoted(places_.buffer(buffer).name); }

  ValueId stored_value(const Store& store) const {
    if (store.unfinished.empty()) return store.value;
    const Instruction& reduction = program_[store.value];
    if (reduction.opcode != Opcode::Reduce) throw refusal("it reduces over the batch alone");
    return reduction.operands[0];
  }

  // A value's stores come straight after it, and its users read it through them, as a tree has only one root.
  int node_for(ValueId id) {
    if (const auto known = known_.find(id); known != known_.end()) return known->second;
    int node = compute(id);
    for (const Store& store : program_.stores) {
      if (&store == destination_ || stored_value(store) != id) continue;
      if (!store.unfinished.empty()) {
        node = reduce(store, node);
      } else if (const int ready = ready_for(store, node); ready == node) {
        node = store_tile(store, node);
      } else {
        store_tile(store, ready);
      }
    }
    return known_[id] = node;
  }

  int compute(ValueId id) {
    const Instruction& instruction = program_[id];
    if (const std::optional<std::string> value = on_host(id))
      return add({.type = "ScalarLoad<float>",
                  .arguments = fill_in("{{$}}", value->starts_with("float(") ? *value : "float(" + *value + ")"),
                  .free = true});
    switch (instruction.opcode) {
      case Opcode::Accumulator: return add({.type = "Accumulator", .free = true});
      case Opcode::Load: return load(id);
      case Opcode::Convert: return cast(instruction.through, instruction.operands[0]);
      case Opcode::Apply: return apply(instruction);
      case Opcode::Reinterpret: throw refusal("it views computed bits as another dtype");
      case Opcode::Check: throw refusal("it has indices or integer division, which must be checked");
      default: throw refusal("it needs an element's position, which no visitor gives");
    }
  }

  // Numbers, and plain arithmetic on wide ones, are worked out before the launch.
  std::optional<std::string> on_host(ValueId id) const {
    const Instruction& instruction = program_[id];
    if (instruction.opcode == Opcode::Constant) return host_literal(instruction.value, instruction.type);
    if (instruction.opcode == Opcode::Size) return fill_in("int64_t($)", Places::number(instruction.index.constant));
    if (instruction.opcode == Opcode::Load && places_.buffer(instruction.buffer).by_value)
      return places_.member(instruction.buffer);
    const bool widens =
        instruction.opcode == Opcode::Convert && is_floating(instruction.through) && bytes_of(instruction.through) >= 4;
    const bool plain =
        instruction.opcode == Opcode::Apply && bytes_of(instruction.type) == 8 &&
        contains(std::array{Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Neg, Op::Reciprocal}, instruction.op);
    if ((!widens && !plain) || !program_.variance(id).empty()) return std::nullopt;
    std::vector<std::string> operands;
    for (const ValueId operand : instruction.operands) {
      const std::optional<std::string> text = on_host(operand);
      if (!text || text->size() > kLongestExpression) return std::nullopt;
      operands.push_back("(" + *text + ")");
    }
    if (widens) return (instruction.through == DType::Float32 ? "float" : "double") + operands[0];
    if (operands.size() == 1) return (instruction.op == Op::Neg ? "-" : "1 / ") + operands[0];
    return join(operands, info(instruction.op).code.substr(1, 3));  // "x + y" and its like
  }

  void require_float(ValueId id, std::string_view use) const {
    const DType type = program_[id].type;
    if (type != DType::Float32 && type != DType::Bool)
      throw refusal(text_of("it has ", use, " on ", name_of(type), ", and a tree computes in float32"));
  }

  std::string operation(const std::string& title, int arity, const std::string& expression, bool adds = false) {
    made_.operations[title] = fill_in(
        "struct $ {\n  static constexpr bool kAdds = $;\n  FN static float apply($) { return $; }\n};", title,
        adds ? "true" : "false", std::string_view("float x, float y, float z").substr(0, 9 * arity - 2), expression);
    return "operations::" + title;
  }

  std::string operation(Op op) {
    const Operation& facts = info(op);
    std::string operands(std::string_view("x, y, z").substr(0, 3 * facts.arity - 2));
    if (facts.typing == Typing::Selection) return operation("where", 3, "x != 0 ? y : z");
    if (facts.typing == Typing::Bits) operands = "x != 0, y != 0";
    return operation(std::string(facts.name), facts.arity, fill_in("math::kernel::$($)", facts.name, operands),
                     op == Op::Add);
  }

  int apply(const Instruction& instruction) {
    std::vector<int> inputs;
    for (const ValueId operand : instruction.operands) {
      inputs.push_back(node_for(operand));
      require_float(operand, info(instruction.op).name);
    }
    return add({fill_in("Compute<$>", operation(instruction.op)), "{}", inputs});
  }

  int round(DType dtype, int input) {
    const std::string_view type = codegen::type_name(dtype);
    const std::string rounding =
        operation(text_of("to_", type), 1, fill_in("math::convert<$$>(x)", dtype == DType::Bool ? "" : "math::", type));
    return add({fill_in("Compute<$>", rounding), "{}", {input}});
  }

  int cast(DType dtype, ValueId operand) {
    const int input = node_for(operand);
    // Whatever reads an edge converts it to float32.
    if (dtype == DType::Float32) return input;
    if (!is_floating(dtype) || dtype == DType::Float64) require_float(operand, text_of("a cast to ", name_of(dtype)));
    return round(dtype, input);
  }

  // CUTLASS rounds to an integer where a cast truncates.
  int ready_for(const Store& store, int node) {
    const DType dtype = places_.buffer(store.buffer).dtype;
    if (dtype == DType::Float8E5M2) throw refusal("its conversion to float8_e5m2 saturates, where a cast overflows");
    if (is_floating(dtype)) return node;
    require_float(store.value, text_of("a store to ", name_of(dtype)));
    return program_[store.value].type == DType::Bool ? node : round(dtype, node);
  }

  DType tile(BufferId buffer, const Affine& address, int& bytes) const {
    places_.require_aligned_lines(buffer, address, address[kColumn], stage_.extent(kColumn), address[kRow], "N");
    bytes += bytes_of(places_.buffer(buffer).dtype);
    return places_.buffer(buffer).dtype;
  }

  std::string tile_stride(const Affine& address) const {
    return fill_in("tile_stride($, $)", Places::number(address[kRow]), Places::number(address[kFirstBatch]));
  }

  // `kind` is Row, Column or Scalar.
  std::string vector_stride(std::string_view kind, const Affine& address) const {
    return fill_in("by_batch<$Stride>($)", kind, Places::number(address[kFirstBatch]));
  }

  int load(ValueId id) {
    const BufferId buffer = program_[id].buffer;
    const Affine& address = program_[id].index;
    if (!program_[id].operands.empty()) throw refusal(places_.buffer(buffer).name + " is read at computed indices");
    const DType dtype = places_.buffer(buffer).dtype;
    const std::string pointer = places_.pointer(buffer, address.constant);
    // What a null pointer would read as. It is spelt out because nvcc drops a bare {} of some types from a list.
    const std::string zero = fill_in("$(0)", element_name(dtype));
    const auto node = [&](std::string_view kind, const std::string& arguments) {
      return add({fill_in("$Load<$>", kind, element_name(dtype)), arguments, {}, name(buffer)});
    };
    switch (codegen::kind_of(program_, id)) {
      case codegen::LoadKind::Scalar:
        return node("Scalar", fill_in("{{$}, {$}, {$}}", zero, pointer, vector_stride("Scalar", address)));
      case codegen::LoadKind::Column:
        if (address[kRow] != 1) throw refusal(places_.buffer(buffer).name + " is not dense along M");
        return node("Column", fill_in("{$, $, $}", pointer, zero, vector_stride("Column", address)));
      case codegen::LoadKind::Row:
        places_.require_aligned_lines(buffer, address, address[kColumn], stage_.extent(kColumn), 0, "N");
        return node("Row", fill_in("{$, $, $}", pointer, zero, vector_stride("Row", address)));
      case codegen::LoadKind::Tile: break;
    }
    tile(buffer, address, made_.loaded_bytes);
    if (made_.source || destination_ == nullptr || dtype != places_.buffer(destination_->buffer).dtype)
      return node("Tile", fill_in("{$, $, $}", pointer, zero, tile_stride(address)));
    made_.source = {dtype, places_.matrix(buffer, address, address[kRow])};
    return node("Source", "{}");
  }

  int store_tile(const Store& store, int input) {
    const DType dtype = tile(store.buffer, store.address, made_.stored_bytes);
    return add({fill_in("TileStore<$>", element_name(dtype)),
                fill_in("{$, $}", places_.pointer(store.buffer, store.address.constant), tile_stride(store.address)),
                {input},
                name(store.buffer)});
  }

  int reduce(const Store& store, int input) {
    const Instruction& reduction = program_[store.value];
    require_float(store.value, "a reduction");
    const bool keeps_rows = !store.unfinished.contains(kRow) && stage_.extent(kRow) > 1;
    const bool keeps_columns = !store.unfinished.contains(kColumn);
    const std::string_view kind = keeps_columns ? "Row" : keeps_rows ? "Column" : "Scalar";
    if ((keeps_columns || keeps_rows) && store.address[keeps_columns ? kColumn : kRow] != 1)
      throw refusal("a reduction's results are not dense along the product's rows or columns");
    const std::string identity =
        fill_in("float($)", host_literal(identity_of(reduction.op, reduction.type), reduction.type));
    made_.totals.emplace_back(store.buffer, identity);
    return add({fill_in("$Reduction<$>", kind, operation(reduction.op)),
                fill_in("{$, $, $}", places_.pointer(store.buffer, store.address.constant), identity,
                        vector_stride(kind, store.address)),
                {input}});
  }

  static constexpr std::size_t kLongestExpression = 1000;

  const ProductStage& stage_;
  const Program& program_;
  const Places& places_;
  bool has_collective_;
  const Store* destination_ = nullptr;
  std::map<ValueId, int> known_;
  Nodes made_;
};

}  // namespace

Nodes make_nodes(const ProductStage& stage, const Places& places, int architecture) {
  // Far more than this would not build in any reasonable time.
  constexpr int kMostValues = 256;
  if (stage.program.value_count() > kMostValues)
    throw refusal(text_of("it has ", stage.program.value_count(), " nodes, past the limit of ", kMostValues));
  return Maker(stage, places, architecture).run();
}

}  // namespace postlude::exporting::cutlass
