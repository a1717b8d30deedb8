#pragma once

#include "targets/cpu/schedule/decoder.hpp"
#include "targets/cpu/target.hpp"

namespace postlude::codegen::cpu {

/// Which mainloop runs a product stage, on which instruction, with what register tile. This alone decides the
/// mainloop's source, with the `Decoder` if b is decoded; all of `Blocking` is passed at run time.
struct Method {
  enum class Loop : std::uint8_t { Packed, Dots, Rows };  // mainloop.hpp, dot_mainloop.hpp and row_mainloop.hpp
  enum class Instruction : std::uint8_t { Fma, Vnni, Amx };
  /// The copy intrinsics of pack.hpp.
  enum class Packing : std::uint8_t { InPlace, Rows, Transpose, Elements };

  Loop loop = Loop::Packed;
  Instruction instruction = Instruction::Fma;
  DType real{};     // float32 or float64: a vector register holds `lanes` of these
  DType a_dtype{};  // in memory; the mainloop casts each operand to the stage's `operand_dtype` as it reads it
  DType b_dtype{};
  int lanes = 0;
  int tile_rows = 0;
  int tile_columns = 0;
  Packing a = Packing::InPlace;
  Packing b = Packing::InPlace;
  bool decodes = false;  // b, which the copy intrinsics then take as float32
  int k_unit = 1;        // a slice of K is a multiple of this

  bool decodes_in_registers() const { return decodes && loop != Loop::Packed; }
  int word_bytes() const { return ir::bytes_of(real); }
  /// How many elements along K one lane of the instruction takes.
  int k_per_word(DType operand) const {
    return instruction == Instruction::Fma ? 1 : word_bytes() / ir::bytes_of(operand);
  }
  /// How many rows of A are packed at a time.
  int packed_rows() const;

  bool operator==(const Method&) const = default;
};

/// The most rows of a tile whose b is decoded in registers. With more, packing is the faster.
constexpr int64_t kMostRowsInRegisters = 24;

std::string_view name_of(Method::Instruction instruction);
std::string_view name_of(Method::Packing packing);
/// The name that reports and `Switches` give to that way of reading an operand.
std::string intrinsic_of(const lowering::Operand& operand, Method::Packing packing);

/// The copy of a box of A or B into a strip or a panel, as the copy pass sees it.
CopyDescriptor descriptor_of_a(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                               const Method& method, const Size& k_extent);
CopyDescriptor descriptor_of_b(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                               const Method& method, const Size& k_extent, int part);

/// The mainloop that one part of a decoded b needs.
struct DecodingMethod {
  Method method;
  Decoder decoder;

  bool operator==(const DecodingMethod&) const = default;
};

struct MethodChoice {
  Method method;                      // for which the stage is cut into blocks
  std::vector<DecodingMethod> parts;  // if b is decoded

  /// Whether the parts are packed in different ways, so that each has a mainloop of its own.
  bool has_mixed_parts() const { return std::ranges::adjacent_find(parts, std::not_equal_to{}) != parts.end(); }
};

/// See `OperandSupport`.
std::optional<std::string> objection_to_gathering(const lowering::Product& product,
                                                  const lowering::Product::Matrix& matrix, const ir::Buffer& buffer,
                                                  int side);

/// Whether a method that was chosen for a stage's own operands can read its addends' too.
bool reads_all_addends(const Method& method, const lowering::Lowering& lowering, const lowering::ProductStage& stage);

MethodChoice choose_method(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                           const Processor& processor, const Switches& switches);

}  // namespace postlude::codegen::cpu
