#include "targets/cpu/schedule/method.hpp"

#include <array>
#include <numeric>

#include "support/text.hpp"
#include "targets/cpu/schedule/groups.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;
using Instruction = Method::Instruction;
using Loop = Method::Loop;
using Packing = Method::Packing;

// Up to this many rows or columns, any product is bound by reading its other operand.
constexpr int64_t kFewLines = 4;

// How many vectors a decoder's unit is lengthened to. Packing decodes whole units even where a block ends within one.
constexpr int kVectorsForDots = 8;
constexpr int kVectorsForRows = 4;
constexpr int kVectorsForPacking = 4;

// Each dot product ends with a sum across lanes, so more rows need a longer K to amortise it. The dot mainloop also
// converts an operand every time it reads it, so it takes fewer rows when there is a conversion.
bool suits_dots(const ProductStage& stage, const Size& k, const Method& method, bool has_amx) {
  constexpr int64_t kMostLines = 32;
  constexpr int64_t kKPerLine = 16;
  const Size columns = stage.column_count();
  const bool converts = method.a_dtype != stage.operand_dtype || method.b_dtype != stage.operand_dtype ||
                        (method.instruction == Instruction::Fma && stage.operand_dtype != method.real);
  const Size most =
      has_amx ? 0 : min(converts ? 2 * kFewLines : kMostLines, k / kKPerLine / method.k_per_word(stage.operand_dtype));
  return has_few_rows(stage, max(kFewLines, most)) ||
         (columns <= std::min(kFewLines, method.lanes / int64_t{2}) && k >= 4 * method.lanes);
}

// The row mainloop adds to each sum once for every eight elements of K. K is limited so that this chain of additions
// is no longer, and so no less accurate, than the packed mainloop's.
bool suits_rows(const ProductStage& stage, bool has_amx) {
  constexpr int64_t kLongestK = 16384;
  return has_few_rows(stage, has_amx ? kFewLines : 2 * kFewLines) && stage.k_extent <= kLongestK;
}

// The fastest way to pack that the copy descriptor allows. Its innermost dimension becomes the lanes of a vector.
Packing choose_packing(const Operand& operand, const CopyDescriptor& descriptor, bool may_stay,
                       const Switches& switches) {
  const auto offered = [&](Packing packing) { return switches.offers(intrinsic_of(operand, packing)); };
  if (may_stay && descriptor.is_dense(0) && !descriptor.converts && offered(Packing::InPlace)) return Packing::InPlace;
  if (descriptor.is_dense(0) && offered(Packing::Rows)) return Packing::Rows;
  if (descriptor.is_dense(1) && offered(Packing::Transpose)) return Packing::Transpose;
  return Packing::Elements;
}

CopyDescriptor descriptor_of(const Lowering& lowering, const ProductStage& stage, const Method& method,
                             const Operand& operand, const std::vector<BoxCopy::Side>& box) {
  const DType local = method.instruction == Instruction::Fma ? method.real : stage.operand_dtype;
  CopyDescriptor descriptor = describe_copy(operand_copy(operand, box, local), stage, lowering.buffers);
  // Even a single gathered row has an offset of its own, so that axis must never count as dense.
  for (CopyDescriptor::Dimension& dimension : descriptor.dimensions) {
    if (operand.gather && dimension.axis == (operand.gather->is_along_k ? kAxisK : kRow))
      dimension.extent = max(dimension.extent, 2);
  }
  return descriptor;
}

// Decoding in registers is repeated for every few rows, while packing is done once and lets AMX multiply.
bool suits_registers(const ProductStage& stage, bool has_amx) {
  return has_few_rows(stage, has_amx ? 2 * kFewLines : kMostRowsInRegisters);
}

void decode_in_registers(DecodingMethod& part, const Decoding& decoding, const ProductStage& stage,
                         const Processor& processor) {
  auto& [method, decoder] = part;
  if (decoder.is_along_k()) {
    order_by_words(decoder, decoding, method.lanes);
    lengthen_unit(decoder, decoding, kVectorsForDots * method.lanes);
    inline_scale(decoder, decoding);
    method.loop = Loop::Dots;
    // A product that is known to have one row compiles no taller tile.
    const bool has_one_row = stage.extent(kRow) == 1;
    method.tile_rows = has_one_row ? 1 : kFewLines;
    method.tile_columns = has_one_row || processor.vector_registers > 16 ? 4 : 2;
    method.k_unit = decoder.unit.size();
  } else {
    lengthen_unit(decoder, decoding, kVectorsForRows * method.lanes);
    method.loop = Loop::Rows;
    method.tile_rows = kMostRowsInRegisters;
    method.tile_columns = method.lanes;
    // With a whole period of rows at a time, their shifts are constants.
    method.k_unit = length(decoder.row_offsets) == 16 ? 16 : 8;
  }
}

// Completes the packing mainloop's method, apart from how it packs b.
void pack_a(Method& method, const Lowering& lowering, const ProductStage& stage, bool has_amx,
            const Switches& switches) {
  if (has_amx) {
    method.instruction = Instruction::Amx;
    method.tile_rows = method.tile_columns = 2 * method.lanes;
  }
  // A float32 A of a bfloat16 product already has the registers' dtype, but must still be rounded.
  const bool may_stay =
      method.instruction == Instruction::Fma && method.a_dtype == stage.operand_dtype && stage.a.stored_extents.empty();
  method.a = choose_packing(stage.a, descriptor_of_a(lowering, stage, method, stage.k_extent), may_stay, switches);
}

MethodChoice choose_for_decoding(Method common, const Lowering& lowering, const ProductStage& stage,
                                 const Processor& processor, bool has_amx, const Switches& switches) {
  const bool in_registers = switches.offers(intrinsic_of(stage.a, Packing::InPlace)) && suits_registers(stage, has_amx);
  if (!in_registers) pack_a(common, lowering, stage, has_amx, switches);
  std::vector<DecodingMethod> parts;
  int k_unit = 1;
  for (const Operand& b : stage.b) {
    const Size column_stride = b.address[kColumn];
    DecodingMethod& part =
        parts.emplace_back(DecodingMethod{common, choose_decoder(*b.decoding, column_stride, common.lanes)});
    if (in_registers) {
      decode_in_registers(part, *b.decoding, stage, processor);
    } else {
      lengthen_unit(part.decoder, *b.decoding, kVectorsForPacking * common.lanes);
      part.method.b = part.decoder.is_along_k() ? Packing::Transpose
                      : column_stride <= 1      ? Packing::Rows
                                                : Packing::Elements;
    }
    k_unit = std::lcm(k_unit, part.method.k_unit);
  }
  common = parts[0].method;
  common.k_unit = k_unit;
  return {common, std::move(parts)};
}

}  // namespace

int Method::packed_rows() const { return a == Packing::Transpose ? std::lcm(tile_rows, lanes) : tile_rows; }

std::string_view name_of(Instruction instruction) {
  return std::array{"fma", "vnni", "amx"}.at(static_cast<int>(instruction));
}

std::string_view name_of(Packing packing) {
  return std::array{"in_place", "rows", "transpose", "elements"}.at(static_cast<int>(packing));
}

std::string intrinsic_of(const Operand& operand, Packing packing) {
  return text_of(operand.gather ? "gather." : "pack.", name_of(packing));
}

CopyDescriptor descriptor_of_a(const Lowering& lowering, const ProductStage& stage, const Method& method,
                               const Size& k_extent) {
  return descriptor_of(lowering, stage, method, stage.a, {{kRow, method.packed_rows()}, {kAxisK, k_extent}});
}

CopyDescriptor descriptor_of_b(const Lowering& lowering, const ProductStage& stage, const Method& method,
                               const Size& k_extent, int part) {
  return descriptor_of(lowering, stage, method, stage.b[part], {{kAxisK, k_extent}, {kColumn, method.lanes}});
}

// A mainloop gathers again for each tile, which is only cheap a whole vector at a time.
std::optional<std::string> objection_to_gathering(const Product& product, const Product::Matrix& matrix,
                                                  const ir::Buffer& /*buffer*/, int side) {
  const int lines = length(product.shape) - 2 + side;
  const bool is_dense = matrix.gather->is_along_k
                            ? matrix.strides[lines] == 1 || (side == 1 && product.column_count() == 1)
                            : matrix.k_stride == 1;
  if (is_dense) return std::nullopt;
  return "its gathered rows are not dense in memory";
}

bool reads_all_addends(const Method& method, const Lowering& lowering, const ProductStage& stage) {
  const auto suits = [](Packing packing, const CopyDescriptor& copy) {
    return packing == Packing::Elements || copy.is_dense(packing == Packing::Transpose ? 1 : 0);
  };
  const Packing for_a = method.loop == Loop::Rows ? Packing::Elements : method.a;
  const Packing for_b = method.loop == Loop::Dots ? Packing::Transpose : method.b;
  return std::ranges::all_of(stage.addends, [&](const Addend& addend) {
    const ProductStage alone = stage.with_only(addend);
    return lowering.buffers[addend.a.buffer].dtype == method.a_dtype &&
           lowering.buffers[addend.b[0].buffer].dtype == method.b_dtype &&
           suits(for_a, descriptor_of_a(lowering, alone, method, addend.k_extent)) &&
           suits(for_b, descriptor_of_b(lowering, alone, method, addend.k_extent, 0));
  });
}

MethodChoice choose_method(const Lowering& lowering, const ProductStage& stage, const Processor& processor,
                           const Switches& switches) {
  const DType dtype = stage.operand_dtype;
  const bool has_amx = (dtype == DType::Int8 || dtype == DType::BFloat16) && processor.enable_amx != nullptr &&
                       switches.offers("amx") && processor.enable_amx();
  Method method;
  method.decodes = stage.b[0].decoding != nullptr;
  method.real = dtype == DType::Float64 ? DType::Float64 : DType::Float32;
  method.a_dtype = lowering.buffers[stage.a.buffer].dtype;
  method.b_dtype = method.decodes ? DType::Float32 : lowering.buffers[stage.b[0].buffer].dtype;
  method.lanes = processor.vector_bytes / method.word_bytes();
  if (dtype == DType::Int8 && processor.vnni && switches.offers("vnni")) method.instruction = Instruction::Vnni;
  // Three quarters of the registers hold totals.
  const int totals = processor.vector_registers * 3 / 4;
  method.tile_rows = 6;
  method.tile_columns = totals / method.tile_rows * method.lanes;

  if (method.decodes) return choose_for_decoding(method, lowering, stage, processor, has_amx, switches);

  const CopyDescriptor a = descriptor_of_a(lowering, stage, method, stage.k_extent);
  const CopyDescriptor b = descriptor_of_b(lowering, stage, method, stage.k_extent, 0);
  // Only packing supplies the zeros of a padded operand.
  const bool is_padded = !stage.a.stored_extents.empty() || !stage.b[0].stored_extents.empty();
  const bool may_stay = !is_padded && switches.offers(intrinsic_of(stage.a, Packing::InPlace)) &&
                        switches.offers(intrinsic_of(stage.b[0], Packing::InPlace));
  if (may_stay && a.is_dense(0) && b.is_dense(1) && suits_dots(stage, planned_k(stage), method, has_amx)) {
    method.loop = Loop::Dots;
    method.tile_columns = 4;
    method.tile_rows = totals > 16 ? 4 : 3;
  } else if (may_stay && b.is_dense(0) && suits_rows(stage, has_amx)) {
    method.loop = Loop::Rows;
    method.instruction = Instruction::Fma;
    method.tile_rows = 2 * kFewLines;
    method.tile_columns = method.lanes;
  } else {
    pack_a(method, lowering, stage, has_amx, switches);
    method.b = choose_packing(stage.b[0], b, false, switches);
  }
  return {method, {}};
}

}  // namespace postlude::codegen::cpu
