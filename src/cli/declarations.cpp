#include "cli/declarations.hpp"

#include <algorithm>
#include <filesystem>

#include "cli/files.hpp"
#include "cli/npy.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::cli {
namespace {

std::optional<int64_t> count_from(std::string_view digits) {
  return digits.starts_with('-') ? std::nullopt : number_from<int64_t>(digits);
}

int64_t parse_extent(std::string_view text, const ProductSizes& sizes) {
  const std::vector<std::string_view> terms = split_at(text, '/');
  const std::string_view top = terms[0];
  const std::optional<int64_t> whole = top == "M"   ? sizes.m
                                       : top == "N" ? sizes.n
                                       : top == "K" ? sizes.k
                                                    : count_from(top);
  const int64_t divisor = terms.size() == 1 ? 1 : count_from(terms[1]).value_or(0);
  if (!whole || divisor == 0 || terms.size() > 2)
    throw ArgumentError("expected a number, a shape such as MxN or 8xN/2, a .npy file, or none");
  if (*whole % divisor != 0) throw ArgumentError(text_of(*whole, " is not a multiple of ", divisor));
  return *whole / divisor;
}

// A shape is never taken for a path, even if a file has that name. Any other file is read by its contents.
bool is_path(std::string_view word) {
  if (word == "none" || word.find_first_not_of("0123456789MNKx/") == std::string_view::npos) return false;
  std::error_code ignored;
  return has_suffix(word, ".npy") || has_suffix(word, ".npz") || std::filesystem::exists(word, ignored);
}

// What comes before the options. A path may have colons of its own.
std::string_view body_of(std::string_view text) {
  for (std::string_view body = text;; body = body.substr(0, body.rfind(':'))) {
    if (is_path(body) || body.find(':') == std::string_view::npos) return body;
  }
}

}  // namespace

ProductSizes parse_sizes(std::string_view text) {
  Shape sizes;
  for (const std::string_view piece : split_at(text, 'x')) sizes.push_back(count_from(piece).value_or(-1));
  if (sizes.size() != 3 || contains(sizes, -1))
    throw ArgumentError(text_of("--shape is MxNxK, such as 100x200x30, and not '", text, "'"));
  return {sizes[0], sizes[1], sizes[2]};
}

DType parse_dtype(std::string_view name) {
  if (const std::optional<DType> dtype = ir::dtype_named(name)) return *dtype;
  std::vector<std::string_view> known;
  for (const ir::DTypeInfo& dtype : ir::dtypes()) known.push_back(dtype.short_name);
  throw ArgumentError(text_of("there is no dtype '", name, "'; there are ", join(known)));
}

bool names_a_file(std::string_view declaration) {
  return !number_from<double>(declaration) && is_path(body_of(declaration));
}

Declared parse_declaration(std::string_view text, const ProductSizes& sizes, DType dtype, bool converts_files) {
  if (text.empty()) throw ArgumentError("the value is empty");
  if (const std::optional<int64_t> integer = number_from<int64_t>(text)) return *integer;
  if (const std::optional<double> real = number_from<double>(text)) return *real;

  const std::string_view body = body_of(text);
  std::vector<std::string_view> options = split_at(text.substr(body.size()), ':');
  options.erase(options.begin());
  const Order order = std::erase(options, "F") > 0 ? Order::Fortran : Order::C;
  if (options.size() > 1) throw ArgumentError("an array has one dtype");
  if (!options.empty()) dtype = parse_dtype(options[0]);

  if (body == "none") return missing(dtype);
  if (is_path(body)) {
    if (order == Order::Fortran) throw ArgumentError("a file gives its own order; leave out :F");
    return parse_npy(read_input(body), converts_files || !options.empty() ? std::optional(dtype) : std::nullopt);
  }
  Shape shape;
  if (!body.empty()) {
    for (const std::string_view extent : split_at(body, 'x')) shape.push_back(parse_extent(extent, sizes));
  }
  return Array(dtype, shape, order);
}

}  // namespace postlude::cli
