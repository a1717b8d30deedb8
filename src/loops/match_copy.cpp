#include "loops/match_copy.hpp"

#include "loops/linear.hpp"
#include "support/overlap.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

using ir::Op;

struct Declined {
  std::string reason;
};

Expression least(const Expression& x, const Expression& y) { return arithmetic(Op::Minimum, x, y); }
Expression greatest(const Expression& x, const Expression& y) { return arithmetic(Op::Maximum, x, y); }
Expression clamp(const Expression& x, const Expression& low, const Expression& high) {
  return least(greatest(x, low), high);
}

bool has_load(const Expression& expression) {
  return any_node(expression, [](const Expression& node) { return node->kind == ExpressionKind::Load; });
}

// What conditions require of the loops, each counted from zero: begin <= i < end.
struct Bounds {
  std::map<int, Expression> begins;
  std::map<int, Expression> ends;
  Expression guard = literal(1);  // over outer variables alone

  void raise(int loop, const Expression& begin) {
    begins.insert_or_assign(loop, begins.contains(loop) ? greatest(begins.at(loop), begin) : begin);
  }
  void lower(int loop, const Expression& end) {
    ends.insert_or_assign(loop, ends.contains(loop) ? least(ends.at(loop), end) : end);
  }

  // The part of [begin, end) that the conditions allow. A false guard empties the first axis, and so the whole box.
  std::pair<Expression, Expression> within(int loop, const Expression& begin, const Expression& end) const {
    const Expression first = begins.contains(loop) ? clamp(begins.at(loop), begin, end) : begin;
    const Expression last = ends.contains(loop) ? clamp(ends.at(loop), first, end) : end;
    return {first, loop == 0 ? choose(guard, last, first) : last};
  }
};

std::optional<Op> negation_of(Op comparison) {
  for (const auto& [x, y] : {std::pair{Op::Lt, Op::Ge}, std::pair{Op::Gt, Op::Le}, std::pair{Op::Eq, Op::Ne}}) {
    if (comparison == x || comparison == y) return comparison == x ? y : x;
  }
  return std::nullopt;
}

// Whether every value of one floating dtype is also a value of another.
bool widens(DType from, DType to) {
  return from == to || (ir::is_floating(from) && ir::info(to).fraction_bits >= ir::info(from).fraction_bits &&
                        ir::info(to).exponent_bits >= ir::info(from).exponent_bits);
}

class Matcher {
 public:
  explicit Matcher(const Program& program) : program_(program) {}

  Match match(const Statement& nest) {
    const Statement store = descend(nest);
    for (const Expression& condition : clipping_conditions_) require(condition, true, clips_);
    const Expression source = find_load(store->operands[1]);
    const Linear from = affine(source->operands[0], "the index");
    const Linear to = affine(store->operands[0], "the index");
    const DType dtype = program_->find(store->name)->dtype;
    Match match{{{source->name, program_->find(source->name)->dtype, from.constant, {}, from.coefficients},
                 {store->name, dtype, to.constant, {}, to.coefficients},
                 {},
                 {},
                 cast(dtype, pad_value_)},
                from.constant,
                to.constant,
                extents_,
                {}};
    require_one_conversion(match.copy);
    for (int loop = 0; loop < length(variables_); ++loop) normalise(loop, match);
    require_distinct_writes(match.copy.destination);
    if (source->name == store->name) require_disjoint(match);
    return match;
  }

 private:
  Statement descend(Statement nest) {
    while (nest->kind == StatementKind::For || nest->kind == StatementKind::If) {
      if (nest->body.size() > 1) throw Declined{"there is more than one store in the nest"};
      if (nest->kind == StatementKind::If) {
        clipping_conditions_.push_back(nest->operands[0]);
      } else {
        add_loop(nest->name, nest->operands[0], nest->operands[1]);
      }
      nest = Statement(nest->body[0]);
    }
    if (nest->kind == StatementKind::Block && !nest->body.empty())
      throw Declined{"there is more than one store in the nest"};
    if (nest->kind != StatementKind::Store)
      throw Declined{"the nest holds something other than loops, conditions and one store"};
    if (variables_.empty()) add_loop("", literal(0), literal(1));
    return nest;
  }

  void add_loop(const std::string& name, const Expression& begin, const Expression& end) {
    const Expression extent = end - begin;
    if (mentions(extent, variables_))
      throw Declined{text_of("the extent of ", name, " depends on another loop variable")};
    require_integer(extent, "the extent");
    const std::optional<int64_t> known = constant_after_cancelling(extent);
    variables_.push_back(name);
    starts_.push_back(begin);
    extents_.push_back(greatest(known ? literal(*known) : extent, literal(0)));
  }

  void require_integer(const Expression& expression, std::string_view role) const {
    if (has_load(expression)) throw Declined{text_of(role, " ", expression.str(), " is not affine: it reads memory")};
    const auto is_real = [&](const Expression& node) {
      const Parameter* parameter = node->kind == ExpressionKind::Variable ? program_->find(node->name) : nullptr;
      return ir::is_floating(parameter != nullptr ? parameter->dtype : node->dtype) ||
             (node->kind == ExpressionKind::Binary && node->op == Op::Div);
    };
    if (any_node(expression, is_real)) throw Declined{text_of(role, " ", expression.str(), " is not an integer")};
  }

  // In terms of loops that start at zero.
  Linear affine(const Expression& expression, std::string_view role) const {
    require_integer(expression, role);
    std::optional<Linear> linear = linearise(expression, variables_);
    if (!linear) throw Declined{text_of(role, " ", expression.str(), " is not affine in the loop variables")};
    for (int loop = 0; loop < length(variables_); ++loop)
      linear->constant = linear->constant + linear->coefficients[loop] * starts_[loop];
    return *linear;
  }

  // Peels casts and selects off the stored value.
  Expression find_load(Expression value) {
    bool padded = false;
    while (value->kind != ExpressionKind::Load) {
      if (!has_load(value)) throw Declined{"nothing is loaded, so it is a fill and not a copy"};
      if (value->kind == ExpressionKind::Cast) {
        casts_.insert(casts_.begin(), value->dtype);
        value = Expression(value->operands[0]);
        continue;
      }
      if (value->kind != ExpressionKind::Select) throw Declined{"there is arithmetic on the loaded value"};
      const bool loads_when_true = has_load(value->operands[1]);
      Expression pad = value->operands[loads_when_true ? 2 : 1];
      if (has_load(pad)) throw Declined{"both arms of the select load"};
      if (mentions(pad, variables_))
        throw Declined{text_of("the pad value ", pad.str(), " depends on a loop variable")};
      for (const DType dtype : casts_) pad = cast(dtype, pad);
      if (padded && pad.str() != pad_value_.str()) throw Declined{"the selects have different pad values"};
      padded = true;
      pad_value_ = pad;
      require(value->operands[0], loads_when_true, pads_);
      value = Expression(value->operands[loads_when_true ? 1 : 2]);
    }
    return value;
  }

  // Adds to `bounds` what it takes for `condition` to have the truth value `truth`.
  void require(const Expression& condition, bool truth, Bounds& bounds) const {
    if (has_load(condition)) throw Declined{text_of("the condition ", condition.str(), " reads memory")};
    const bool binary = condition->kind == ExpressionKind::Binary;
    const std::optional<Op> negated = binary ? negation_of(condition->op) : std::nullopt;
    if (!mentions(condition, variables_)) {
      const Expression test = truth ? condition : make({ExpressionKind::Not, {condition}});
      bounds.guard = integer_in(bounds.guard) == 1
                         ? test
                         : make({.kind = ExpressionKind::Binary, .operands = {bounds.guard, test}, .op = Op::And});
    } else if (condition->kind == ExpressionKind::Not) {
      require(condition->operands[0], !truth, bounds);
    } else if (binary && (condition->op == Op::And || condition->op == Op::Or)) {
      if ((condition->op == Op::And) != truth)
        throw Declined{text_of("the condition ", condition.str(), " may leave holes")};
      for (const Expression& operand : condition->operands) require(operand, truth, bounds);
    } else if (negated) {
      require_integer(condition, "the condition");
      compare(truth ? condition->op : *negated, condition->operands[0] - condition->operands[1], condition, bounds);
    } else {
      compare(truth ? Op::Ne : Op::Eq, condition, condition, bounds);
    }
  }

  // Requires `difference op 0`.
  void compare(Op op, const Expression& difference, const Expression& condition, Bounds& bounds) const {
    const Linear linear = affine(difference, "the condition on");
    const auto declined = [&](std::string_view why) {
      return Declined{text_of("the condition ", condition.str(), " ", why)};
    };
    std::vector<int> loops;
    for (int loop = 0; loop < length(variables_); ++loop) {
      if (integer_in(linear.coefficients[loop]) != 0) loops.push_back(loop);
    }
    if (loops.empty()) return require(arithmetic(op, linear.constant, literal(0)), true, bounds);
    if (loops.size() > 1) throw declined("couples loop variables");
    const int loop = loops[0];
    const std::optional<int64_t> scale = integer_in(linear.coefficients[loop]);
    if (!scale) throw declined("scales a loop variable by a number whose sign is not known");

    // Requires sign * difference + slack <= 0.
    const auto at_most_zero = [&](int64_t sign, int64_t slack) {
      const Expression rest = literal(-sign) * linear.constant - literal(slack);
      const Expression quotient = arithmetic(Op::FloorDivide, rest, literal(*scale) * literal(*scale < 0 ? -1 : 1));
      if ((*scale > 0) == (sign > 0)) {
        bounds.lower(loop, quotient + literal(1));
      } else {
        bounds.raise(loop, literal(0) - quotient);
      }
    };
    if (op == Op::Lt || op == Op::Le || op == Op::Eq) at_most_zero(1, op == Op::Lt ? 1 : 0);
    if (op == Op::Gt || op == Op::Ge || op == Op::Eq) at_most_zero(-1, op == Op::Gt ? 1 : 0);
    if (op != Op::Ne) return;
    const Expression last = extents_[loop] - literal(1);
    if (constant_after_cancelling(linear.constant) == 0) {
      bounds.raise(loop, literal(1));
    } else if (constant_after_cancelling(linear.constant + literal(*scale) * last) == 0) {
      bounds.lower(loop, last);
    } else {
      throw declined("leaves holes");
    }
  }

  // A descriptor converts once, from the source's dtype to the destination's.
  void require_one_conversion(const Copy& copy) const {
    DType narrowest = copy.source.dtype;
    for (const DType dtype : casts_) {
      if (dtype == copy.destination.dtype) {
        narrowest = dtype;
      } else if (!widens(narrowest, dtype)) {
        throw Declined{
            text_of("the value is rounded through ", ir::info(dtype).short_name, ", which neither buffer has")};
      }
    }
  }

  // An `if` clips both sides; within what is left, a select pads the source.
  void normalise(int loop, Match& match) const {
    Copy& copy = match.copy;
    const auto [written_begin, written_end] = clips_.within(loop, literal(0), extents_[loop]);
    const auto [read_begin, read_end] = pads_.within(loop, written_begin, written_end);
    const auto distance = [](const Expression& begin, const Expression& end) {
      return begin.str() == end.str() ? literal(0) : end - begin;
    };
    copy.destination.shape.push_back(distance(written_begin, written_end));
    copy.destination.offset = copy.destination.offset + written_begin * copy.destination.strides[loop];
    copy.source.shape.push_back(distance(read_begin, read_end));
    copy.source.offset = copy.source.offset + read_begin * copy.source.strides[loop];
    copy.pad_before.push_back(distance(written_begin, read_begin));
    copy.pad_after.push_back(distance(read_end, written_end));
    Bounds both = clips_;
    if (pads_.ends.contains(loop)) both.lower(loop, pads_.ends.at(loop));
    match.limits.push_back(both.ends.contains(loop) ? both.ends.at(loop) : extents_[loop]);
  }

  static void require_distinct_writes(const Region& destination) {
    Shape shape;
    Shape strides;
    for (int dim = 0; dim < length(destination.shape); ++dim) {
      const std::optional<int64_t> extent = integer_in(destination.shape[dim]);
      const std::optional<int64_t> stride = integer_in(destination.strides[dim]);
      if (extent == 0) return;
      if (!extent || !stride) continue;
      shape.push_back(*extent);
      strides.push_back(*stride);
    }
    if (overlaps_itself(shape, strides) == true)
      throw Declined{text_of("an element of ", destination.buffer, " is written twice")};
  }

  // Goes by the clamped regions where they are constant, and else by the whole box.
  static void require_disjoint(const Match& match) {
    const Copy& copy = match.copy;
    const auto apart = [&](const Expression& gap, const std::vector<Expression>& read,
                           const std::vector<Expression>& written) {
      std::vector<Multiples> terms;
      for (int dim = 0; dim < length(read); ++dim) {
        const auto reads = integer_in(read[dim]);
        const auto writes = integer_in(written[dim]);
        const auto read_stride = integer_in(copy.source.strides[dim]);
        const auto write_stride = integer_in(copy.destination.strides[dim]);
        if (!reads || !writes || !read_stride || !write_stride) return false;
        terms.insert(terms.end(), {{*read_stride, 0, *reads - 1}, {*write_stride, 1 - *writes, 0}});
      }
      const std::optional<int64_t> distance = constant_after_cancelling(gap);
      return distance && can_sum_to(terms, *distance) == false;
    };
    if (!apart(copy.destination.offset - copy.source.offset, copy.source.shape, copy.destination.shape) &&
        !apart(match.destination_origin - match.source_origin, match.box, match.box)) {
      throw Declined{text_of("the source and destination ranges in ", copy.source.buffer, " may overlap")};
    }
  }

  const Program& program_;
  std::vector<std::string> variables_;
  std::vector<Expression> starts_;
  std::vector<Expression> extents_;
  std::vector<Expression> clipping_conditions_;
  Bounds clips_;
  Bounds pads_;
  std::vector<DType> casts_;  // innermost first
  Expression pad_value_ = literal(0);
};

}  // namespace

std::variant<Match, std::string> match_copy(const Program& program, const Statement& nest) {
  try {
    return Matcher(program).match(nest);
  } catch (const Declined& declined) {
    return declined.reason;
  }
}

}  // namespace postlude::loops
