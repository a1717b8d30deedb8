#pragma once

// `V<T>` is kLanes values of T, on the compiler's own vector types, so one text serves AVX-512, AVX2 and NEON.
// The generator defines kLanes and Real, the type that the product is summed in.

#include "backends/common/kernel/types.hpp"

#define ALWAYS_INLINE __attribute__((always_inline))
#define FN inline ALWAYS_INLINE
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

FN double infinity() { return __builtin_inf(); }
FN double not_a_number() { return __builtin_nan(""); }
FN i64 least(i64 x, i64 y) { return x < y ? x : y; }
FN i64 pieces_in(i64 x, i64 unit) { return (x + unit - 1) / unit; }
FN i64 rounded_up(i64 x, i64 unit) { return pieces_in(x, unit) * unit; }

template <class T>
using SignedLike = Either<sizeof(T) == 8, i64, i32>;

template <class T>
struct V {
  using Element = T;
  // A bool is a lane of all ones or all zeros, as comparisons leave it.
  using Lane = Either<kSame<T, bool>, SignedLike<Real>, T>;
  typedef Lane Native __attribute__((vector_size(kLanes * sizeof(Lane))));
  typedef Lane Unaligned __attribute__((vector_size(kLanes * sizeof(Lane)), aligned(1), may_alias));

  V() = default;
  FN V(Native native) : lanes(native) {}
  // Subtracting zero folds away, where adding it would have to turn -0 into +0.
  template <class Number>
  FN explicit V(Number x) : lanes((kSame<T, bool> ? Lane(-Lane(x)) : Lane(x)) - Native{}) {}

  Native lanes;
};

template <class T>
constexpr int kBits = 8 * sizeof(typename T::Lane);

template <int... I>
struct Lanes {};
template <int Count, int... I>
struct AllLanes : AllLanes<Count - 1, Count - 1, I...> {};
template <int... I>
struct AllLanes<0, I...> : Lanes<I...> {};

/// Whether a V<T> takes two registers. g++ splits arithmetic on those, but compares and selects them lane by lane.
template <class T>
constexpr bool kIsWide = sizeof(typename V<T>::Lane) > sizeof(Real);

template <class T>
struct Halves {
  typedef typename V<T>::Lane Half __attribute__((vector_size(sizeof(V<T>) / 2)));
  FN explicit Halves(V<T> x) { __builtin_memcpy(this, &x, sizeof x); }
  Half low, high;
};

/// The mask of a wide vector, from those of its halves.
template <class Half, int... I>
FN V<bool> joined_masks(Half low, Half high, Lanes<I...>) {
  return __builtin_shufflevector((V<bool>::Native)low, (V<bool>::Native)high, (2 * I)...);
}

#define POSTLUDE_ARITHMETIC(op)         \
  template <class T>                    \
  FN V<T> operator op(V<T> x, V<T> y) { \
    return x.lanes op y.lanes;          \
  }
#define POSTLUDE_COMPARISON(op)                                                                \
  template <class T>                                                                           \
  FN V<bool> operator op(V<T> x, V<T> y) {                                                     \
    if constexpr (kIsWide<T>) {                                                                \
      const Halves<T> left(x), right(y);                                                       \
      return joined_masks(left.low op right.low, left.high op right.high, AllLanes<kLanes>{}); \
    } else {                                                                                   \
      return __builtin_convertvector(x.lanes op y.lanes, V<bool>::Native);                     \
    }                                                                                          \
  }
POSTLUDE_ARITHMETIC(+)
POSTLUDE_ARITHMETIC(-)
POSTLUDE_ARITHMETIC(*)
POSTLUDE_ARITHMETIC(/)
POSTLUDE_ARITHMETIC(&)
POSTLUDE_ARITHMETIC(|)
POSTLUDE_ARITHMETIC(^)
POSTLUDE_ARITHMETIC(<<)
POSTLUDE_ARITHMETIC(>>)
POSTLUDE_COMPARISON(==)
POSTLUDE_COMPARISON(!=)
POSTLUDE_COMPARISON(<)
POSTLUDE_COMPARISON(<=)
POSTLUDE_COMPARISON(>)
POSTLUDE_COMPARISON(>=)

template <class T>
FN V<T> operator-(V<T> x) {
  return -x.lanes;
}

template <class To, class From>
FN V<To> cast(V<From> x) {
  return __builtin_convertvector(x.lanes, typename V<To>::Native);
}

template <class To, class From>
FN V<To> reinterpret(V<From> x) {
  return (typename V<To>::Native)x.lanes;
}

template <class T>
FN V<T> where(V<bool> condition, V<T> x, V<T> y) {
  using Bits = SignedLike<typename V<T>::Lane>;
  if constexpr (kIsWide<T>) {
    return reinterpret<T>(reinterpret<Bits>(y) ^
                          ((reinterpret<Bits>(x) ^ reinterpret<Bits>(y)) & cast<Bits>(condition)));
  } else {
    return cast<Bits>(condition).lanes ? x.lanes : y.lanes;
  }
}

template <class T, class Function>
FN V<T> each_lane(Function function) {
  V<T> result;
  for (int lane = 0; lane < kLanes; ++lane) result.lanes[lane] = function(lane);
  return result;
}

template <int... I>
FN V<i32> lane_numbers(Lanes<I...>) {
  return V<i32>::Native{I...};
}
FN V<i32> lane_numbers() { return lane_numbers(AllLanes<kLanes>{}); }

template <int kDistance, class T, int... I>
FN V<T> swap_lanes(V<T> x, Lanes<I...>) {
  return __builtin_shufflevector(x.lanes, x.lanes, (I ^ kDistance)...);
}

/// Combines all lanes in a fixed order, and leaves the result in each.
template <int kDistance = kLanes / 2, class T, class Combine>
FN V<T> across_lanes(V<T> x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x.lanes[0] - typename V<T>::Native{};
  } else {
    return across_lanes<kDistance / 2>(combine(x, swap_lanes<kDistance>(x, AllLanes<kLanes>{})), combine);
  }
}

template <class T>
FN T sum_of_lanes(V<T> x) {
  return across_lanes(x, [](V<T> a, V<T> b) ALWAYS_INLINE { return a + b; }).lanes[0];
}

/// `x` in the first `count` lanes, and `fill` in the padding.
template <class T>
FN V<T> masked(V<T> x, int count, V<T> fill) {
  return count == kLanes ? x : where(lane_numbers() < V<i32>(count), x, fill);
}

/// Calls `body(index, count)` for each vector of [begin, end). The count is a constant in all but the last.
template <class Body>
FN void for_each_vector(i64 begin, i64 end, Body body) {
  ROLLED for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, int(end - begin));
}
