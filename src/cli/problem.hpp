#pragma once

#include "cli/declarations.hpp"
#include "cli/subcommands.hpp"
#include "frontend/language/script.hpp"
#include "runtime/compilation.hpp"

namespace postlude::cli {

/// A function or an epilogue, and its inputs, as a command line gives them.
class Problem {
 public:
  struct Input {
    std::string name;
    Declared declared;
    bool is_from_file = false;
    bool is_undeclared = false;  // an argument that the command line left out, and so is random
    bool is_constant = false;    // an integer that the function needs while it is traced
    double scale = 1;            // of its elements, if they are random

    /// Whether a kernel never sees it.
    bool is_absent() const { return is_constant || std::holds_alternative<Missing>(declared); }
  };

  /// `automatic` gives the target that `auto` stands for.
  Problem(const Invocation& invocation, const std::function<Target()>& automatic);

  /// An epilogue's a and b, and then the arguments that the call gives.
  const std::vector<Input>& inputs() const { return inputs_; }
  std::string_view noun() const { return operand_count() > 0 ? "epilogue" : "function"; }
  int operand_count() const { return script_.form == language::Form::Epilogue ? 2 : 0; }
  /// The variables that are returned, where they are variables and are distinct.
  std::vector<std::string> result_names() const;
  std::string_view target_name() const;
  /// On the host, until a caller that will run it says otherwise.
  const runtime::Request& request() const { return request_; }

  /// Gives elements to the arrays that are to be random.
  void fill(std::uint64_t seed);

  /// Adds a random input that the function does not have, and returns its number.
  int add_input(DType dtype, const Shape& shape);

  /// Traces the function over buffers like those of `inputs`.
  ir::Graph trace(const std::vector<ir::Buffer>& buffers) const;
  /// The request for another graph over the same inputs.
  runtime::Request request_for(ir::Graph graph) const;

  /// The start of every outcome. It lists the inputs, so that no default goes unseen.
  Outcome describe() const;

 private:
  void read_operands(const Invocation& invocation);
  void read_arguments(const Invocation& invocation, DType dtype);
  const Array& operand(ir::BufferId id) const { return std::get<Array>(inputs_[id].declared); }
  std::vector<ir::Buffer> buffers() const;

  language::Script script_;
  ProductSizes sizes_{};
  std::vector<Input> inputs_;
  runtime::Request request_{};
};

/// This machine's GPU if it has one that Postlude can use, and otherwise its CPU.
Target best_target_here();

bool is_gpu(Target target);

/// The request as it would be made with the arrays where its target runs.
runtime::Request on_device(runtime::Request request);

}  // namespace postlude::cli
