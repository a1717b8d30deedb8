#include "ir/scalar.hpp"

#include <cmath>
#include <cstring>
#include <limits>

#include "support/text.hpp"

namespace postlude::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A binary floating-point format. e4m3 has no infinities, and spends all but one code of its top exponent on numbers.
class FloatFormat {
 public:
  explicit FloatFormat(DType dtype)
      : fraction_bits_(info(dtype).fraction_bits),
        exponent_bits_(info(dtype).exponent_bits),
        finite_only_(dtype == DType::Float8E4M3) {}

  double decode(std::uint64_t code) const {
    const std::uint64_t magnitude = code & (sign_bit() - 1);
    const double sign = (code & sign_bit()) != 0 ? -1 : 1;
    if (magnitude > largest_code()) return !finite_only_ && magnitude == largest_code() + 1 ? sign * kInfinity : kNan;
    const int field = static_cast<int>(magnitude >> fraction_bits_);
    const std::uint64_t significand = (magnitude & (one() - 1)) + (field > 0 ? one() : 0);
    return sign * std::ldexp(static_cast<double>(significand), std::max(field, 1) - bias() - fraction_bits_);
  }

  std::uint64_t encode(double x) const {
    if (std::isnan(x)) return sign_bit() - 1;
    const std::uint64_t sign = std::signbit(x) ? sign_bit() : 0;
    const std::uint64_t overflow = largest_code() + (finite_only_ ? 0 : 1);
    if (std::isinf(x)) return sign | overflow;
    const int exponent = std::max(x == 0 ? -bias() : std::ilogb(x), 1 - bias());
    const auto steps = static_cast<std::uint64_t>(std::nearbyint(std::ldexp(std::fabs(x), fraction_bits_ - exponent)));
    // The leading one of `steps` carries into the exponent field, as does a round up to the next power of two.
    return sign | std::min(overflow, (static_cast<std::uint64_t>(exponent + bias() - 1) << fraction_bits_) + steps);
  }

 private:
  int bias() const { return (1 << (exponent_bits_ - 1)) - 1; }
  std::uint64_t one() const { return std::uint64_t{1} << fraction_bits_; }
  std::uint64_t sign_bit() const { return one() << exponent_bits_; }
  std::uint64_t largest_code() const { return finite_only_ ? sign_bit() - 2 : sign_bit() - one() - 1; }

  int fraction_bits_;
  int exponent_bits_;
  bool finite_only_;
};

double round_to(double x, DType dtype) {
  if (dtype == DType::Float64) return x;
  if (dtype == DType::Float32) return static_cast<float>(x);
  const FloatFormat format(dtype);
  return format.decode(format.encode(x));
}

Scalar wrap(std::uint64_t bits, DType dtype) {
  const int spare = 64 - 8 * bytes_of(dtype);
  if (info(dtype).category == Category::Signed) return Scalar::of_integer(static_cast<int64_t>(bits << spare) >> spare);
  return {bits << spare >> spare};
}

Scalar saturate(double x, DType dtype) {
  if (std::isnan(x)) return {};
  if (x <= static_cast<double>(lowest(dtype).exact_integer(dtype))) return lowest(dtype);
  if (x >= static_cast<double>(highest(dtype).exact_integer(dtype))) return highest(dtype);
  return Scalar::of_integer(static_cast<Int128>(x));
}

}  // namespace

Scalar convert(Scalar x, DType from, DType to) {
  if (to == DType::Bool) return Scalar::of_integer(is_floating(from) ? x.real() != 0 : x.bits != 0);
  if (is_integer(to)) return is_floating(from) ? saturate(x.real(), to) : wrap(x.bits, to);
  return Scalar::of_real(round_to(is_floating(from) ? x.real() : static_cast<double>(x.exact_integer(from)), to));
}

Scalar lowest(DType dtype) {
  if (is_floating(dtype)) return Scalar::of_real(-kInfinity);
  return info(dtype).category == Category::Signed ? Scalar{~highest(dtype).bits} : Scalar{};
}

Scalar highest(DType dtype) {
  if (is_floating(dtype)) return Scalar::of_real(kInfinity);
  if (dtype == DType::Bool) return {1};
  return {~std::uint64_t{0} >> (64 - 8 * bytes_of(dtype) + (info(dtype).category == Category::Signed ? 1 : 0))};
}

static_assert(std::endian::native == std::endian::little, "scalars are read and written through their low bytes");

Scalar read_scalar(const void* address, DType dtype) {
  std::uint64_t code = 0;
  std::memcpy(&code, address, bytes_of(dtype));
  if (dtype == DType::Float64) return {code};
  if (dtype == DType::Float32) return Scalar::of_real(std::bit_cast<float>(static_cast<std::uint32_t>(code)));
  if (is_floating(dtype)) return Scalar::of_real(FloatFormat(dtype).decode(code));
  return convert({code}, DType::UInt64, dtype);
}

void write_scalar(void* address, DType dtype, Scalar x) {
  const std::uint64_t code =
      is_floating(dtype) && dtype != DType::Float64 ? FloatFormat(dtype).encode(x.real()) : x.bits;
  std::memcpy(address, &code, bytes_of(dtype));
}

Scalar bitcast(Scalar x, DType from, DType to) {
  std::uint64_t code = 0;
  write_scalar(&code, from, x);
  return read_scalar(&code, to);
}

std::string to_string(Scalar x, DType dtype) {
  if (is_floating(dtype)) return real_to_string(x.real());
  return dtype == DType::UInt64 ? std::to_string(x.bits) : std::to_string(x.integer());
}

}  // namespace postlude::ir
