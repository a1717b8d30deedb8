#include "cli/problem.hpp"

#include <cmath>

#include "cli/default_shapes.hpp"
#include "cli/files.hpp"
#include "cli/flags.hpp"
#include "frontend/products.hpp"
#include "frontend/trace.hpp"
#include "runtime/views.hpp"
#include "support/lexer.hpp"
#include "support/spelling.hpp"
#include "support/warnings.hpp"

namespace postlude::cli {
namespace {

using language::Form;

constexpr ProductSizes kDefaultSizes = {512, 768, 256};

using NamedTarget = std::pair<std::string, Target>;
const std::vector<NamedTarget> kTargets = {{"auto", Target::Auto},
                                           {"cpu", Target::Cpu},
                                           {"sm80", Target::Sm80},
                                           {"sm90", Target::Sm90},
                                           {"reference", Target::Reference}};

// So that a mistyped path is reported as one.
bool looks_like_a_path(std::string_view word) {
  const auto has_any = [&](std::string_view characters) {
    return word.find_first_of(characters) != std::string_view::npos;
  };
  const bool has_product = word.find("accum") != std::string_view::npos || has_any("@");
  return word == "-" ||
         (!has_any("(\n") && (has_suffix(word, ".py") || (has_any("./") && !has_any(" ") && !has_product)));
}

Source source_of(const std::string& word) {
  std::error_code ignored;
  if (!looks_like_a_path(word) && !std::filesystem::is_regular_file(word, ignored))
    return {word, word.find("accum") == std::string::npos ? "<function>" : "<epilogue>"};
  return {read_input(word, kMaxTextBytes + 1), word == "-" ? "<stdin>" : word};
}

// Text that names accum is an epilogue. So is text with no product at all, which then fails for lack of accum.
language::Script script_of(const Source& source) {
  language::Script function = language::parse(source, Form::Function);
  const bool is_epilogue = contains(function.argument_names(), "accum") || !has_product(function);
  return is_epilogue ? language::parse(source, Form::Epilogue) : function;
}

// For a product's b, so that the product's elements are of about the size of the others.
double scale_for(int64_t k) { return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(k, 1))); }

Options options_of(const Invocation& invocation, const std::function<Target()>& automatic) {
  const auto target = choice<Target>(invocation, "--target", kTargets);
  return {target == Target::Auto ? automatic() : target, invocation.has("--strict"), invocation.has("--tune"),
          invocation.has("--precise"), invocation.has("--tf32")};
}

template <class Parse>
auto blaming(std::string_view words, Parse parse) try {
  return parse();
} catch (const ArgumentError& error) {
  throw ArgumentError(text_of(words, ": ", error.what()));
}

ProductSizes sizes_of(const Shape& a, const Shape& b) {
  return {a.size() > 1 ? a.end()[-2] : 1, b.size() > 1 ? b.back() : 1, a.back()};
}

}  // namespace

Problem::Problem(const Invocation& invocation, const std::function<Target()>& automatic)
    : script_(script_of(source_of(invocation.function))) {
  request_.options = options_of(invocation, automatic);
  sizes_ = invocation.has("--shape") ? parse_sizes(invocation.value("--shape")) : kDefaultSizes;
  if (script_.form == Form::Epilogue) {
    read_operands(invocation);
    const DType product = ir::accumulator_dtype(operand(0).dtype);
    read_arguments(invocation, ir::is_floating(product) ? product : DType::Float32);
  } else if (invocation.has("-a") || invocation.has("-b")) {
    throw ArgumentError("-a and -b give the operands of accum, which this function lacks; declare each as NAME=VALUE");
  } else {
    read_arguments(invocation, parse_dtype(invocation.value("--dtype", "f32")));
  }
  try {
    request_ = request_for(trace(buffers()));
  } catch (const UnsupportedError&) {
    // As in Python: an integer is a run-time value, unless the function needs it as a size or a dimension,
    // or computes more from it than 64 bits may hold.
    for (Input& input : inputs_) input.is_constant = std::holds_alternative<int64_t>(input.declared);
    request_ = request_for(trace(buffers()));
  }
  const std::vector<std::string> names = result_names();
  for (int i = 0; i < length(names); ++i) request_.signature.buffers[request_.signature.result(i)].name = names[i];
}

void Problem::read_operands(const Invocation& invocation) {
  const std::string a = invocation.value("-a", "MxK");
  const std::string b = invocation.value("-b", "KxN");
  if (!invocation.has("--shape") && names_a_file(a) != names_a_file(b))
    throw ArgumentError("with a file for only one of -a and -b, give --shape too");
  const ProductSizes given = sizes_;
  DType dtype = parse_dtype(invocation.value("--dtype", "f32"));
  const auto read = [&](std::string_view name, const std::string& text) {
    return blaming(text_of("-", name, " ", text), [&] {
      const Declared declared = parse_declaration(text, given, dtype, invocation.has("--dtype"));
      const auto* array = std::get_if<Array>(&declared);
      if (array == nullptr || array->shape.empty()) throw ArgumentError("an operand is a matrix, a batch or a vector");
      dtype = array->dtype;
      return Input{std::string(name), declared, names_a_file(text)};
    });
  };
  // The one that says more comes first, and lends the other its dtype.
  if ((names_a_file(b) && !names_a_file(a)) || !invocation.has("-a")) {
    inputs_ = {read("b", b), read("a", a)};
    std::swap(inputs_[0], inputs_[1]);
  } else {
    inputs_ = {read("a", a), read("b", b)};
  }
  sizes_ = sizes_of(operand(0).shape, operand(1).shape);
  inputs_[1].scale = scale_for(sizes_.k);
  if (invocation.has("--shape") && sizes_ != given) {
    throw ArgumentError(text_of("--shape is ", invocation.value("--shape"), ", but a is ", operand(0).type(),
                                " and b is ", operand(1).type()));
  }
}

void Problem::read_arguments(const Invocation& invocation, DType dtype) {
  const std::vector<std::string> names = script_.argument_names();
  std::map<std::string, std::string> values;
  for (const std::string& declaration : invocation.declarations) {
    const std::string name = declaration.substr(0, declaration.find('='));
    if (name == declaration)
      throw ArgumentError(text_of("'", declaration, "' is not NAME=VALUE; put text with spaces in quotes"));
    if (!contains(names, name)) {
      throw ArgumentError(
          text_of("the ", noun(), " has no argument ", name, suggestion(name, {names.begin(), names.end()})));
    }
    if (!values.emplace(name, declaration.substr(name.size() + 1)).second)
      throw ArgumentError(text_of(name, " is declared twice"));
  }
  const std::vector<DefaultShape> defaults = default_shapes(script_);
  for (int i = 0; i < length(names); ++i) {
    const bool is_undeclared = !values.contains(names[i]);
    if (is_undeclared && script_.has_default(i)) continue;
    const std::string& value = values.emplace(names[i], defaults[i].extents).first->second;
    const Declared declared =
        blaming(text_of(names[i], "=", value), [&] { return parse_declaration(value, sizes_, dtype); });
    inputs_.push_back({names[i], declared, names_a_file(value), is_undeclared});
    if (defaults[i].summed != 0) inputs_.back().scale = scale_for(defaults[i].summed == 'K' ? sizes_.k : sizes_.n);
  }
}

std::vector<ir::Buffer> Problem::buffers() const {
  std::vector<ir::Buffer> buffers;
  for (const Input& input : inputs_) {
    const auto* array = std::get_if<Array>(&input.declared);
    const DType number = std::holds_alternative<double>(input.declared) ? DType::Float64 : DType::Int64;
    buffers.push_back(array != nullptr
                          ? runtime::buffer_of(input.name, {nullptr, array->dtype, array->shape, array->strides})
                          : runtime::number_buffer(input.name, number));
  }
  return buffers;
}

ir::Graph Problem::trace(const std::vector<ir::Buffer>& buffers) const {
  frontend::Trace trace;
  std::optional<Value> product;
  if (script_.form == Form::Epilogue) {
    const Value a = trace.argument(0, buffers[0]);
    product = frontend::accumulator(a, {trace.argument(1, buffers[1])}, std::nullopt);
  }
  const std::vector<std::string> names = script_.argument_names();
  std::vector<std::optional<language::Datum>> arguments(names.size());
  for (ir::BufferId id = operand_count(); id < length(inputs_); ++id) {
    const Input& input = inputs_[id];
    std::optional<language::Datum>& argument = arguments[std::ranges::find(names, input.name) - names.begin()];
    if (input.is_constant) {
      argument = std::get<int64_t>(input.declared);
    } else if (const auto* absent = std::get_if<Missing>(&input.declared)) {
      argument = trace.missing(absent->dtype, absent->fill, product && shape_of(*product).empty());
    } else {
      argument = trace.argument(id, buffers[id]);
    }
  }
  const language::Returned returned = language::evaluate(script_, product, arguments);
  const auto may_overflow = [&](const Input& input) {
    const auto* integer = std::get_if<int64_t>(&input.declared);
    if (integer == nullptr || input.is_constant || returned.integers_fit == language::IntegersFit::Always) return false;
    return returned.integers_fit == language::IntegersFit::NotSurely || *integer >= language::kSmallInteger ||
           *integer <= -language::kSmallInteger;
  };
  if (std::ranges::any_of(inputs_, may_overflow)) throw UnsupportedError("arithmetic on an integer may pass 64 bits");
  return trace.finish(returned.values);
}

runtime::Request Problem::request_for(ir::Graph graph) const {
  runtime::Request request{std::move(graph), {buffers(), length(inputs_)}, {}, request_.options, {}, {operand_count()}};
  runtime::add_results(request.signature, request.graph, {});
  return request;
}

std::vector<std::string> Problem::result_names() const {
  std::vector<std::string> names;
  const int count = length(request_.graph.results());
  for (int i = 0; i < count; ++i) {
    const std::string name(script_.result_name(i));
    names.push_back(!name.empty() && !contains(names, name) ? name : count == 1 ? "result" : text_of("result-", i));
  }
  return names;
}

std::string_view Problem::target_name() const {
  return std::ranges::find(kTargets, request_.options.target, &NamedTarget::second)->first;
}

void Problem::fill(std::uint64_t seed) {
  for (ir::BufferId id = 0; id < length(inputs_); ++id) {
    auto* array = std::get_if<Array>(&inputs_[id].declared);
    if (array != nullptr && !array->elements)
      fill_randomly(*array, seed * 2 * ir::kMaxArguments + id, inputs_[id].scale, sizes_.n);
  }
}

int Problem::add_input(DType dtype, const Shape& shape) {
  inputs_.push_back({text_of("operand ", inputs_.size()), Array(dtype, shape)});
  return length(inputs_) - 1;
}

Outcome Problem::describe() const {
  std::vector<std::string> phrases;
  std::vector<Json> entries;
  for (const Input& input : inputs_) {
    std::string what = "none";
    Json::Members entry = {{"name", input.name}};
    if (const auto* array = std::get_if<Array>(&input.declared)) {
      what =
          array->type() + (array->strides == ir::contiguous_strides(array->shape).values() ? "" : " in Fortran order");
      entry.insert(entry.end(),
                   {{"dtype", ir::name_of(array->dtype)}, {"shape", array->shape}, {"strides", array->strides}});
    } else if (const auto* real = std::get_if<double>(&input.declared)) {
      what = real_to_string(*real);
      entry.emplace_back("value", *real);
    } else if (const auto* integer = std::get_if<int64_t>(&input.declared)) {
      what = text_of(*integer);
      entry.emplace_back("value", *integer);
    }
    phrases.push_back(text_of(input.name, ": ", what));
    entries.push_back(Json::object(entry));
  }
  return {join(phrases) + "\n", {{"target", target_name()}, {"inputs", entries}}};
}

Target best_target_here() try {
  if (!runtime::cuda_driver_version()) return Target::Cpu;
  return runtime::CudaDevice::get(0).gpu().architecture == 90 ? Target::Sm90 : Target::Sm80;
} catch (const TargetError& error) {
  warn_once(text_of("using the CPU, as no GPU can be used: ", error.what()));
  return Target::Cpu;
}

bool is_gpu(Target target) { return target == Target::Sm80 || target == Target::Sm90; }

runtime::Request on_device(runtime::Request request) {
  if (is_gpu(request.options.target)) request.device = Device::cuda();
  return request;
}

}  // namespace postlude::cli
