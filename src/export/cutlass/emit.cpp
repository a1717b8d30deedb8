#include "export/cutlass/emit.hpp"

#include <numeric>

#include "export/cutlass/tree.hpp"
#include "targets/cuda/emit/emit.hpp"

namespace postlude::exporting::cutlass {
namespace {

using namespace ir;
using namespace lowering;

class Emitter {
 public:
  Emitter(const Lowering& lowering, const native::Interface& interface, const Settings& settings)
      : lowering_(lowering),
        stage_(lowering.products.front()),
        interface_(interface),
        settings_(settings),
        places_(lowering, interface),
        code_(native::begin_source(build_command(settings.architecture))) {}

  std::string run() {
    check_operands();
    const Nodes nodes = make_nodes(stage_, places_, settings_.architecture);
    include_cutlass();
    code_.line("\nnamespace $_cutlass {", interface_.name);
    print_math(nodes);
    print_configuration(nodes);
    code_.include(fill_in("export/cutlass/kernel/sm$.cuh", settings_.architecture));
    code_.line("\n// The visitor tree.");
    Code tree_arguments;
    print_tree(code_, tree_arguments, nodes.nodes);
    code_.line("using Gemm = GemmWith<$>;", lacks_destination(nodes) ? "Tree<Destination, Root>" : "Root");
    print_arguments(nodes, tree_arguments);
    Code finishing;
    for (int i = 0; i < length(lowering_.after); ++i) print_finish(lowering_.after[i], i, finishing);
    print_run(nodes, finishing);
    code_.line("\n}  // namespace $_cutlass", interface_.name);

    native::open_entry_points(code_, interface_, Places::number(places_.workspace_bytes()));
    std::string members;
    for (const native::Parameter& parameter : interface_.parameters)
      members += parameter.identifier.empty() ? "" : parameter.identifier + ", ";
    code_.line("return $_cutlass::run({m, $workspace}, stream) ? POSTLUDE_OK : POSTLUDE_TARGET_ERROR;", interface_.name,
               members);
    code_.close();
    return code_.text();
  }

 private:
  // A collective that stores nothing still needs a type to stage, which it looks for only at the top of a tree.
  bool lacks_destination(const Nodes& nodes) const { return settings_.architecture != 80 && !nodes.destination; }
  bool b_runs_along_k() const { return stage_.b[0].k_stride == 1; }
  Size b_line_stride() const { return b_runs_along_k() ? stage_.b[0].address[kColumn] : stage_.b[0].k_stride; }

  void check_operands() const {
    const DType dtype = stage_.operand_dtype;
    if (dtype == DType::Float64) throw refusal("its operands are float64, and a tree computes in float32");
    if (dtype == DType::Float32 && !settings_.tf32) throw refusal("its float32 operands need the option tf32");
    if (is_float8(dtype) && settings_.architecture == 80) throw refusal("SM80 has no float8 product");
    constexpr int64_t kColumnUnit = 8;
    if (stage_.extent(kColumn) % kColumnUnit != 0)
      throw refusal(text_of("N is ", stage_.extent(kColumn), ", which is not a multiple of ", kColumnUnit));
    const Operand& a = stage_.a;
    const Operand& b = stage_.b[0];
    places_.require_aligned_lines(a.buffer, a.address, a.k_stride, stage_.k_extent, a.address[kRow], "K");
    if (b_runs_along_k() || bytes_of(dtype) != 2) {
      places_.require_aligned_lines(b.buffer, b.address, b.k_stride, stage_.k_extent, b_line_stride(), "K");
    } else {
      places_.require_aligned_lines(b.buffer, b.address, b.address[kColumn], stage_.extent(kColumn), b_line_stride(),
                                    "N");
    }
  }

  void include_cutlass() {
    code_.line("\n#include <cutlass/cutlass.h>");
    const std::vector<std::string_view> headers =
        settings_.architecture == 80
            ? std::vector<std::string_view>{"gemm/device/gemm_universal.h", "epilogue/threadblock/fusion/visitors.hpp",
                                            "gemm/kernel/default_gemm_universal_with_visitor.h"}
            : std::vector<std::string_view>{"epilogue/collective/collective_builder.hpp",
                                            "gemm/collective/collective_builder.hpp", "gemm/kernel/gemm_universal.hpp"};
    for (const std::string_view header : headers) code_.line("#include <cutlass/$>", header);
    code_.line("#include <cutlass/gemm/device/gemm_universal_adapter.h>");
    code_.include("export/cutlass/kernel/atomic.cuh");
  }

  void print_math(const Nodes& nodes) {
    const bool fast = !settings_.precise && bytes_of(stage_.operand_dtype) <= 2;
    code_.line("\nnamespace math {");
    code_.include(fast ? "targets/cuda/kernel/fast_math.cuh" : "targets/cuda/kernel/math.cuh");
    code_.line("namespace kernel {\n$}  // namespace kernel\n}  // namespace math", codegen::operation_templates());
    code_.line("\nnamespace operations {");
    for (const auto& [title, definition] : nodes.operations) code_.append(definition);
    code_.line("}  // namespace operations");
  }

  // Ping-pong hides an epilogue. The wider tile wins where K is long and the epilogue leaves it the registers.
  void print_configuration(const Nodes& nodes) {
    const bool wide = settings_.architecture == 90 && bytes_of(stage_.operand_dtype) == 2 && stage_.k_extent >= 2048 &&
                      stage_.extent(kColumn) >= 256 && nodes.totals.empty() &&
                      nodes.loaded_bytes + nodes.stored_bytes <= 4;
    // Promoting fp8 sums takes a second set of registers, so two warpgroups share the tile.
    const bool cooperative = wide || is_float8(stage_.operand_dtype);
    if (settings_.architecture != 80) check_shared_memory(nodes, cooperative);
    code_.line("\nusing ElementAB = $;", element_name(stage_.operand_dtype));
    code_.line("using LayoutB = cutlass::layout::$;", b_runs_along_k() ? "ColumnMajor" : "RowMajor");
    code_.line("constexpr int kTileRows = 128, kTileColumns = $;", wide ? 256 : 128);
    if (settings_.architecture == 80) return;
    const auto element = [](const std::optional<Outside>& tile) { return tile ? element_name(tile->dtype) : "void"; };
    code_.line("using ElementSource = $;\nusing ElementDestination = $;", element(nodes.source),
               element(nodes.destination));
    code_.line("using Stored = $;", nodes.destination ? element(nodes.destination) : "cutlass::half_t");
    if (settings_.architecture == 90) code_.line("constexpr bool kCooperative = $;", cooperative ? "true" : "false");
  }

  // Each loaded tile is staged four patches deep, and each stored one two. The product needs three stages of its own.
  void check_shared_memory(const Nodes& nodes, bool cooperative) const {
    constexpr int kRoom = (227 - 3 * 32 - 8) << 10;
    const bool bytewise = nodes.destination && bytes_of(nodes.destination->dtype) == 1;
    const int subtile =
        (cooperative || settings_.architecture == 100 ? 128 : 64) * (bytewise && !cooperative ? 64 : 32);
    if (subtile * (4 * nodes.loaded_bytes + 2 * nodes.stored_bytes) > kRoom)
      throw refusal("it loads and stores more tiles than shared memory can stage");
  }

  void print_arguments(const Nodes& nodes, const Code& tree_arguments) {
    code_.open("\nstruct Call");
    code_.line("int64_t m;");
    for (const native::Parameter& parameter : interface_.parameters) {
      if (!parameter.identifier.empty()) code_.line("$ $;", native::c_type(parameter), parameter.identifier);
    }
    code_.line("void* workspace;");
    code_.close(";");
    code_.open("\ninline Gemm::Arguments arguments_for(const Call& call)");
    code_.line("[[maybe_unused]] const int64_t m = call.m;");
    code_.append(tree_arguments.text());
    const auto matrix = [](const std::optional<Outside>& tile) { return tile ? tile->matrix : "{nullptr, 0, 0}"; };
    code_.open("const Problem problem =");
    code_.line("int($), $, $, int($),", Places::number(stage_.extent(kRow)), stage_.extent(kColumn), stage_.k_extent,
               Places::number(stage_.batch_count()));
    code_.line("$,", places_.matrix(stage_.a.buffer, stage_.a.address, stage_.a.address[kRow]));
    code_.line("$,", places_.matrix(stage_.b[0].buffer, stage_.b[0].address, b_line_stride()));
    code_.line("$,\n$,", matrix(nodes.source), matrix(nodes.destination));
    code_.close(";");
    code_.line(
        "return gemm_arguments<Gemm>(problem, $);",
        lacks_destination(nodes) ? "Tree<Destination, Root>::Arguments{root, Destination::Arguments{}}" : "root");
    code_.close();
  }

  // A visitor reduces in float32 and cannot go on from there, so a small kernel makes each result of its totals.
  void print_finish(const LoopStage& stage, int index, Code& launches) {
    codegen::ParameterBlock parameters;
    codegen::Printer printer(stage.program, lowering_, parameters, codegen::Printer::coordinates_of(stage));
    Code body;
    body.open("static __global__ void run(Parameters p, i64 points)");
    body.line("const i64 point = i64(blockIdx.x) * blockDim.x + threadIdx.x;\nif (point >= points) return;");
    std::vector<Axis> axes(stage.rank);
    std::iota(axes.begin(), axes.end(), 0);
    printer.decompose(body, "i64", "point", axes);
    codegen::print_point(body, printer, stage, [&](ValueId id) { return codegen::cuda::access_element(printer, id); },
                         {});
    const Store& store = stage.program.stores.front();
    body.line("*($) = narrow<$>($);", printer.address(store.buffer, store.address), printer.stored_type(store.buffer),
              codegen::Printer::name(store.value));
    body.close();
    const std::string space = text_of("math::kernel::finish_", index);
    code_.line("\nnamespace $ {\n$$}  // namespace $", space, parameters.declaration(), body.text(), space);

    launches.open("");
    launches.line("$::Parameters p;", space);
    for (const codegen::ParameterBlock::Field& field : parameters.fields())
      launches.line("p.$ = $;", field.name, value_of(parameters, field));
    const std::string points = Places::number(stage.point_count());
    launches.line("if (!launch_helper($::run, $, stream, p, $)) return false;", space, points, points);
    launches.close();
  }

  std::string value_of(const codegen::ParameterBlock& parameters, const codegen::ParameterBlock::Field& field) const {
    for (const codegen::ParameterBlock::ArgumentField& argument : parameters.argument_fields()) {
      if (argument.position != field.position) continue;
      const Buffer& buffer = lowering_.buffers[argument.buffer];
      if (buffer.by_value) return places_.member(argument.buffer);
      return places_.pointer(argument.buffer, argument.byte_offset / bytes_of(buffer.dtype),
                             fill_in("std::remove_pointer_t<decltype(p.$)>", field.name));
    }
    return Places::number(field.value);
  }

  void print_run(const Nodes& nodes, const Code& finishing) {
    code_.open("\ninline bool run(const Call& call, void* stream)");
    code_.line("const int64_t m = call.m;");
    for (const auto& [buffer, identity] : nodes.totals) {
      const std::string count = Places::number(element_count(lowering_.buffers[buffer].shape));
      code_.line("if (!launch_helper(fill, $, stream, $, $, $)) return false;", count, places_.pointer(buffer, 0),
                 count, identity);
    }
    code_.line("if (m > 0 && !launch<Gemm>(arguments_for(call), stream)) return false;");
    code_.append(finishing.text());
    code_.line("return true;");
    code_.close();
  }

  const Lowering& lowering_;
  const ProductStage& stage_;
  const native::Interface& interface_;
  const Settings& settings_;
  Places places_;
  Code code_;
};

}  // namespace

std::string build_command(int architecture) {
  const std::string target =
      architecture == 80 ? "-arch=sm_80" : fill_in("-gencode=arch=compute_$a,code=sm_$a", architecture, architecture);
  return text_of("nvcc ", target, " -std=c++17 -DNDEBUG --expt-relaxed-constexpr -w -I$CUTLASS/include -c");
}

std::string emit_source(const Lowering& lowering, const native::Interface& interface, const Settings& settings) {
  return Emitter(lowering, interface, settings).run();
}

}  // namespace postlude::exporting::cutlass
