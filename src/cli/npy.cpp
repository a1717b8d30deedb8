#include "cli/npy.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "postlude/error.hpp"
#include "support/lexer.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace postlude::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::string_view kZipMagic = "PK";
constexpr int kHeaderAlignment = 64;

using Code = std::pair<std::string_view, DType>;
constexpr auto kCodes = std::to_array<Code>({{"b1", DType::Bool},
                                             {"i1", DType::Int8},
                                             {"i2", DType::Int16},
                                             {"i4", DType::Int32},
                                             {"i8", DType::Int64},
                                             {"u1", DType::UInt8},
                                             {"u2", DType::UInt16},
                                             {"u4", DType::UInt32},
                                             {"u8", DType::UInt64},
                                             {"f2", DType::Float16},
                                             {"f4", DType::Float32},
                                             {"f8", DType::Float64}});

struct Header {
  std::optional<std::string> description;
  std::optional<Order> order;
  std::optional<Shape> shape;
};

std::string_view take(std::string_view& rest, std::size_t count) {
  if (count > rest.size()) throw ArgumentError("it ends within its header");
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

Shape parse_shape(Lexer& lexer) {
  Shape shape;
  lexer.require("(");
  while (!lexer.accept(")")) {
    const std::optional<int64_t> extent = number_from<int64_t>(lexer.peek().text);
    if (lexer.peek().kind != Token::Kind::Number || !extent) lexer.fail("expected an extent");
    shape.push_back(*extent);
    lexer.next();
    if (!lexer.at(")")) lexer.require(",");
  }
  return shape;
}

// The header is a Python dict.
Header parse_header(std::string_view text) try {
  const Source source{std::string(text)};
  Lexer lexer(source);
  Header header;
  lexer.require("{");
  while (!lexer.accept("}")) {
    const std::string_view key = lexer.require(Token::Kind::String, "a key");
    lexer.require(":");
    if (key == "descr") {
      header.description = lexer.require(Token::Kind::String, "a plain dtype, and not records");
    } else if (key == "shape") {
      header.shape = parse_shape(lexer);
    } else if (key == "fortran_order") {
      header.order = lexer.at("True") ? Order::Fortran : Order::C;
      if (!lexer.accept("True")) lexer.require("False");
    } else {
      lexer.fail("expected descr, fortran_order or shape", key);
    }
    if (!lexer.at("}")) lexer.require(",");
  }
  lexer.accept(Token::Kind::Newline);
  lexer.require(Token::Kind::End, "the end of the header");
  if (!header.description || !header.order || !header.shape) lexer.fail("expected descr, fortran_order and shape");
  return header;
} catch (const UnsupportedError& error) {
  throw ArgumentError(text_of("its header cannot be read: ", error.what()));
}

DType stored_dtype(std::string_view description, std::optional<DType> asked) {
  const bool has_byte_order = !description.empty() && contains(std::string_view("<>|="), description[0]);
  const std::string_view code = description.substr(has_byte_order ? 1 : 0);
  if (const auto found = std::ranges::find(kCodes, code, &Code::first); found != kCodes.end()) return found->second;
  if (code == "f1") return DType::Float8E5M2;  // as ml_dtypes saves it
  if (code != "V1" && code != "V2")
    throw ArgumentError(text_of("its dtype, '", printable(description), "', is not supported"));
  if (!asked || !(code == "V1" ? ir::is_float8(*asked) : *asked == DType::BFloat16))
    throw ArgumentError(
        text_of("it holds raw bytes; if they are ", code == "V1" ? "e4m3, add :e4m3" : "bfloat16, add :bf16"));
  return *asked;
}

}  // namespace

Array parse_npy(std::string_view bytes, std::optional<DType> dtype) {
  if (bytes.starts_with(kZipMagic)) {
    throw ArgumentError(
        "it is a zip archive, such as an .npz, and not a .npy file; save one of its arrays, as in "
        "numpy.save('x.npy', numpy.load('x.npz')['x'])");
  }
  if (!bytes.starts_with(kMagic)) throw ArgumentError("it is not a .npy file; write the array with numpy.save");
  bytes.remove_prefix(kMagic.size());
  const int version = static_cast<unsigned char>(take(bytes, 2)[0]);
  if (version < 1 || version > 3) throw ArgumentError(text_of("its format, version ", version, ", is not supported"));
  const std::string_view size_field = take(bytes, version == 1 ? 2 : 4);
  std::uint32_t header_bytes = 0;
  std::memcpy(&header_bytes, size_field.data(), size_field.size());
  const Header header = parse_header(take(bytes, header_bytes));

  Array array(stored_dtype(*header.description, dtype), *header.shape, *header.order);
  if (array.bytes() != std::ssize(bytes))
    throw ArgumentError(text_of("it has ", bytes.size(), " bytes of data, and ", array.type(), " has ", array.bytes()));
  std::byte* const first = array.allocate().elements.get();
  std::byte* const end = first + bytes.size();
  std::memcpy(first, bytes.data(), bytes.size());
  if (const int size = ir::bytes_of(array.dtype); header.description->starts_with('>')) {
    for (std::byte* element = first; element != end; element += size) std::reverse(element, element + size);
  }
  if (array.dtype == DType::Bool)
    std::replace_if(
        first, end, [](std::byte x) { return x != std::byte{0}; }, std::byte{1});
  return array.converted(dtype.value_or(array.dtype));
}

std::string to_npy(const Array& array) {
  const auto code = std::ranges::find(kCodes, array.dtype, &Code::second);
  if (code == kCodes.end()) return to_npy(array.converted(DType::Float32));
  std::string header =
      text_of("{'descr': '<", code->first, "', 'fortran_order': False, 'shape': ", ir::to_string(array.shape), "}");
  const int64_t preamble = length(kMagic) + 4;
  header.resize(round_up(preamble + length(header) + 1, kHeaderAlignment) - preamble, ' ');
  header.back() = '\n';
  std::string bytes = text_of(kMagic, '\1', '\0', static_cast<char>(header.size() % 256),
                              static_cast<char>(header.size() / 256), header);
  return bytes.append(reinterpret_cast<const char*>(array.elements.get()), array.bytes());
}

}  // namespace postlude::cli
