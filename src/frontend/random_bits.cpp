#include "frontend/random_bits.hpp"

#include "postlude/error.hpp"

namespace postlude::frontend {
namespace {

using namespace ir;

// 2^64 divided by the golden ratio. Its multiples, and those of its high half, spread counters over all the bits.
constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int kHalf = 32;

int width_of(const Expr& x) { return 8 * bytes_of(x->dtype); }

// An Expr's own numbers are doubles, which cannot hold 64 bits.
Expr word(const Expr& like, std::uint64_t bits) {
  return {like.graph(), like.graph().constant(convert({bits}, DType::UInt64, like->dtype), like->dtype)};
}

Expr folded(const Expr& x, int shift) { return bitwise_xor(x, highest_bits(x, width_of(x) - shift)); }

// The output function of SplitMix64.
Expr mixed(const Expr& x) {
  const Expr first = folded(x, 30) * word(x, 0xBF58476D1CE4E5B9);
  return folded(folded(first, 27) * word(x, 0x94D049BB133111EB), 31);
}

// Each dimension has its own positions, so that a shard along any of them can add its offset.
Expr row_numbers(const Expr& like) {
  Expr rows = word(like, 0);
  Size stride = 1;
  for (int dim = like.rank() - 2; dim >= 0; --dim) {
    rows = dim == like.rank() - 2 ? like.positions(dim) : rows + like.positions(dim) * like.size(stride);
    stride *= like->shape[dim];
  }
  return rows;
}

}  // namespace

Expr highest_bits(const Expr& x, int count) {
  return bitwise_right_shift(x, word(x, width_of(x) - count)) & word(x, (std::uint64_t{1} << count) - 1);
}

// A row's 64-bit key is costly, but a kernel finds it once for many elements. Each element then takes a 32-bit hash,
// with the multipliers of Wellons's lowbias32: ten instructions, where a share of Philox takes over 15. The key's
// halves enter in different rounds, so no row is a shifted copy of another. Without the third round, a row of millions
// of elements is correlated with itself.
Expr random_bits(const Expr& seed, int stream, const Sizes& shape, DType dtype) {
  if (!shape.empty() && shape.back() > int64_t{1} << kHalf)
    throw UnsupportedError("random numbers need a last dimension of at most 2^32; draw them in several rows");
  const Expr like = seed.broadcast(shape);
  const Expr golden = word(seed, kGolden);
  const Expr stream_key = mixed(seed + mixed(word(seed, stream + 1) * golden));
  const Expr key = mixed(stream_key + row_numbers(like) * golden);
  const Expr columns = shape.empty() ? word(seed, 0) : like.positions(like.rank() - 1);
  if (dtype == DType::Int64) return mixed(key + columns * golden);

  const Expr counter = columns.relabel(dtype);
  const Expr step = word(counter, kGolden >> kHalf);
  const Expr start = counter * step + key.relabel(dtype);
  const Expr middle = folded(start, 16) * word(counter, 0x7FEB352D) + highest_bits(key, kHalf).relabel(dtype);
  return folded(folded(middle, 15) * word(counter, 0x846CA68B), 16) * step;
}

}  // namespace postlude::frontend
