#include "targets/cuda/emit/fast_forms.hpp"

#include <cmath>
#include <utility>

#include "codegen/printer.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;

// A factor that is folded into an exponent costs it as many bits as its logarithm has.
constexpr double kLargestFactor = 256;

bool is_moderate(double factor) { return factor >= 1 / kLargestFactor && factor <= kLargestFactor; }

std::string literal(double number) { return fill_in("f32($)", to_string(Scalar::of_real(number), DType::Float64)); }

class Finder {
 public:
  Finder(const Program& program, const EpiloguePass& pass) : program_(program), pass_(pass) {
    needed_.insert(pass.kept.begin(), pass.kept.end());
    for (const ValueId id : pass.reductions) needed_.insert(program[id].operands[0]);
    for (const Store& store : pass.stores) needed_.merge(store.operands());
    readers_.insert(needed_.begin(), needed_.end());
    for (const ValueId id : pass.values) readers_.insert(program[id].operands.begin(), program[id].operands.end());
  }

  FastForms run() {
    FastForms forms;
    for (auto next = pass_.values.rbegin(); next != pass_.values.rend(); ++next) {
      root_ = *next;
      leaves_.clear();
      if (!needed_.contains(root_)) {
        forms.unneeded.insert(root_);
      } else if (const std::optional<std::string> expression = root_expression()) {
        forms.expressions[root_] = *expression;
        needed_.insert(leaves_.begin(), leaves_.end());
      } else {
        needed_.insert(program_[root_].operands.begin(), program_[root_].operands.end());
      }
    }
    return forms;
  }

 private:
  // A product, less its constants.
  struct Term {
    double factor = 1;
    std::vector<ValueId> values;
  };

  // Whether a value is an `op` that may be taken apart, as nothing else reads it.
  bool is_free(ValueId id, Op op) const {
    const Instruction& instruction = program_[id];
    return instruction.opcode == Opcode::Apply && instruction.op == op && instruction.type == DType::Float32 &&
           (id == root_ || (readers_.count(id) == 1 && contains(pass_.values, id)));
  }

  bool is_constant(ValueId id) const { return program_[id].opcode == Opcode::Constant; }

  // Only a chain is taken apart, so the values that are left multiply in the order in which they were written.
  Term term_of(ValueId id) const {
    const std::vector<ValueId>& operands = program_[id].operands;
    const auto times = [](Term term, double factor) { return Term{term.factor * factor, std::move(term.values)}; };
    if (is_constant(id)) return {program_[id].value.real(), {}};
    if (is_free(id, Op::Neg)) return times(term_of(operands[0]), -1);
    if (is_free(id, Op::Div) && is_constant(operands[1]))
      return times(term_of(operands[0]), 1 / program_[operands[1]].value.real());
    if (!is_free(id, Op::Mul)) return {1, {id}};
    Term longer = term_of(operands[0]);
    Term shorter = term_of(operands[1]);
    if (longer.values.size() < shorter.values.size()) std::swap(longer, shorter);
    if (shorter.values.size() > 1) return {1, {id}};
    longer.values.insert(longer.values.end(), shorter.values.begin(), shorter.values.end());
    return times(std::move(longer), shorter.factor);
  }

  std::string leaf(ValueId id) { return Printer::name(leaves_.emplace_back(id)); }

  // A function's argument, as a value and a positive scale.
  std::string scaled(ValueId id) {
    Term term = term_of(id);
    if (term.values.empty() || !is_moderate(std::abs(term.factor))) term = {1, {id}};
    return fill_in("$($), $", term.factor < 0 ? "-" : "",
                   join(term.values, " * ", [&](ValueId value) { return leaf(value); }),
                   literal(std::abs(term.factor)));
  }

  // `height` times a function that can take it in.
  std::optional<std::string> call(ValueId id, double height) {
    const std::vector<ValueId>& operands = program_[id].operands;
    if (is_free(id, Op::Exp)) return fill_in("scaled_exp($, $)", scaled(operands[0]), literal(std::log2(height)));
    if (is_free(id, Op::Sigmoid) && height == 1) return fill_in("scaled_sigmoid($)", scaled(operands[0]));
    for (int side = 0; side < 2 && is_free(id, Op::Add); ++side) {
      const ValueId other = operands[1 - side];
      if (is_free(operands[side], Op::Erf) && is_constant(other) && program_[other].value.real() == 1) {
        return fill_in("one_plus_erf($, $, $)", scaled(program_[operands[side]].operands[0]), literal(height),
                       literal(std::log2(height)));
      }
    }
    return std::nullopt;
  }

  std::optional<std::string> root_expression() {
    if (program_[root_].type != DType::Float32) return std::nullopt;
    const Term term = term_of(root_);
    if (!is_moderate(std::abs(term.factor))) return std::nullopt;
    bool folded = false;
    const std::string product = join(term.values, " * ", [&](ValueId id) {
      const std::optional<std::string> expression = folded ? std::nullopt : call(id, std::abs(term.factor));
      folded = folded || expression;
      return expression ? *expression : leaf(id);
    });
    return folded ? std::optional(term.factor < 0 ? "-" + product : product) : std::nullopt;
  }

  const Program& program_;
  const EpiloguePass& pass_;
  std::set<ValueId> needed_;
  std::multiset<ValueId> readers_;
  ValueId root_ = 0;
  std::vector<ValueId> leaves_;  // that the root's expression reads
};

}  // namespace

bool allows_fast_math(const lowering::Lowering& lowering, const Settings& settings) {
  if (settings.precise) return false;
  if (lowering.accumulator) return bytes_of(lowering.product.operand_dtype) <= 2;
  return std::ranges::all_of(lowering.graph.results(), [&](NodeId id) {
    return is_floating(lowering.graph[id].dtype) && bytes_of(lowering.graph[id].dtype) == 2;
  });
}

FastForms find_fast_forms(const Program& program, const EpiloguePass& pass) { return Finder(program, pass).run(); }

}  // namespace postlude::codegen::cuda
