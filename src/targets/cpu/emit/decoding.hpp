#pragma once

#include "codegen/printer.hpp"
#include "targets/cpu/schedule/method.hpp"

namespace postlude::codegen::cpu {

/// Prints the constants that the headers of kernel/decoding need.
void emit_decoder(Code& source, const Decoder& decoder);

/// Prints what a kernel tells its mainloop about a decoded b.
class WeightEmitter {
 public:
  WeightEmitter(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const MethodChoice& choice,
                ParameterBlock& parameters)
      : lowering_(lowering), stage_(stage), choice_(choice), parameters_(parameters) {}

  /// For each weight, the function that computes its factors, and one that describes it as a `Weight`.
  void emit_functions(Code& code);
  /// Fills in `tile.weights`. `printer` is the epilogue's, whose coordinates are at the tile's corner.
  void emit_weights(Code& code, Printer& printer) const;
  bool has_mixed_parts() const { return choice_.has_mixed_parts(); }

 private:
  /// Several parts may read one weight, whose functions are named after the first of them.
  int first_reader(int part) const;
  void emit_description(Code& code, int part);

  const lowering::Lowering& lowering_;
  const lowering::ProductStage& stage_;
  const MethodChoice& choice_;
  ParameterBlock& parameters_;
};

/// Prints the function `name`, which answers a `FactorRequest`. Its parameters' names start with `name` too.
void emit_factors(Code& code, const std::string& name, const lowering::Lowering& lowering,
                  const lowering::Decoding& decoding, const Decoder& decoder, ParameterBlock& parameters);

}  // namespace postlude::codegen::cpu
