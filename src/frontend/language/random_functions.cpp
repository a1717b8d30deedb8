#include "frontend/language/random_functions.hpp"

#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"

namespace postlude::language {
namespace {

using frontend::Trace;
using Distribution = Value (*)(const Sizes&, DType, const Value&);

Function seeded(std::string_view name, std::vector<Function::Parameter> parameters, Evaluator evaluate) {
  parameters.push_back({"seed", None{}});
  return {name, std::move(parameters), std::move(evaluate), Function::Family::Random};
}

Value seed_of(const Data& x) { return x.back().is<None>() ? Trace::current().call_seed() : x.back().value(); }

Function of_size(std::string_view name, Distribution draw) {
  return seeded(name, {{"size"}, {"dtype", None{}}}, [draw](const Data& x) {
    return draw(x[0].sizes(), x[1].is<None>() ? Trace::current().default_float() : x[1].dtype(), seed_of(x));
  });
}

Function like(std::string_view name, Distribution draw) {
  return seeded(name, {{"x"}, {"dtype", None{}}}, [draw](const Data& x) {
    return draw(shape_of(x[0].value()), x[1].is<None>() ? x[0].value().dtype() : x[1].dtype(), seed_of(x));
  });
}

Datum bernoulli_of(const Data& x) {
  const Value drawn = bernoulli(shape_of(x[0].value()), x[x[1].is<None>() ? 0 : 1].value(), seed_of(x));
  return frontend::relabel(drawn, x[0].value().dtype());
}

Datum exponential_of(const Data& x) { return exponential(shape_of(x[0].value()), x[0].value().dtype(), seed_of(x)); }

Datum dropout_of(const Data& x) { return x[2].flag() ? dropout(x[0].value(), x[1].value(), seed_of(x)) : x[0].value(); }

}  // namespace

std::vector<Function> random_functions() {
  return {of_size("rand", rand),
          of_size("randn", randn),
          like("rand_like", rand),
          like("randn_like", randn),
          seeded("exponential_like", {{"x"}}, exponential_of),
          seeded("bernoulli", {{"x"}, {"p", None{}}}, bernoulli_of),
          seeded("dropout", {{"x"}, {"p", 0.5}, {"training", true}}, dropout_of)};
}

}  // namespace postlude::language
