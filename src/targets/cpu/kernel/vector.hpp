#pragma once

// `V<T>` is kLanes values of T, on the compiler's own vector types, so one text serves AVX-512, AVX2 and NEON.
// The generator defines kLanes and Real, the type that the product is summed in.

#include "codegen/kernel/types.hpp"

#define ALWAYS_INLINE __attribute__((always_inline))
#define FN inline ALWAYS_INLINE
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

FN double infinity() { return __builtin_inf(); }
FN double not_a_number() { return __builtin_nan(""); }
FN i64 least(i64 x, i64 y) { return x < y ? x : y; }
FN i64 clamped(i64 x, i64 most) { return x < 0 ? 0 : least(x, most); }
FN i64 pieces_in(i64 x, i64 unit) { return (x + unit - 1) / unit; }
FN i64 rounded_up(i64 x, i64 unit) { return pieces_in(x, unit) * unit; }

template <class T>
using SignedLike = Either<sizeof(T) == 8, i64, i32>;

template <int... I>
struct Lanes {};
template <int Count, int... I>
struct AllLanes : AllLanes<Count - 1, Count - 1, I...> {};
template <int... I>
struct AllLanes<0, I...> : Lanes<I...> {};

template <class Lane, int kCount>
struct NativeOf {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
  typedef Lane Unaligned __attribute__((vector_size(kCount * sizeof(Lane)), aligned(1), may_alias));
};

// A bool is a lane of all ones or all zeros, as comparisons leave it.
template <class T>
using LaneOf = Either<kSame<T, bool>, SignedLike<Real>, T>;

/// Whether a V<T> takes two registers. It is then held as two, since g++ would keep one long vector in memory, and
/// compare it lane by lane.
template <class T>
constexpr bool kIsWide = sizeof(LaneOf<T>) > sizeof(Real);

template <class T, bool = kIsWide<T>>
struct Registers {
  using Native = typename NativeOf<LaneOf<T>, kLanes>::Type;
  Native lanes;
};
template <class T>
struct Registers<T, true> {
  using Native = typename NativeOf<T, kLanes / 2>::Type;
  Native low, high;
};

template <class T>
struct V : Registers<T> {
  using Element = T;
  using Lane = LaneOf<T>;
  using Native = typename Registers<T>::Native;

  V() = default;
  FN V(Native native) : Registers<T>{native} { static_assert(!kIsWide<T>); }
  FN V(Native low, Native high) : Registers<T>{low, high} {}
  template <class Number>
  FN explicit V(Number x) {
    // Subtracting zero folds away, where adding it would have to turn -0 into +0.
    const Native all = (kSame<T, bool> ? Lane(-Lane(x != 0)) : Lane(x)) - Native{};
    if constexpr (kIsWide<T>) {
      this->low = this->high = all;
    } else {
      this->lanes = all;
    }
  }

  FN Lane operator[](int lane) const {
    if constexpr (kIsWide<T>) {
      return lane < kLanes / 2 ? this->low[lane] : this->high[lane - kLanes / 2];
    } else {
      return this->lanes[lane];
    }
  }
};

template <class T>
constexpr int kBits = 8 * sizeof(typename T::Lane);

/// The lanes kFirst, kFirst + kStep and so on, of two native vectors end to end.
template <int kFirst, int kStep, class Native, int... I>
FN auto shuffle(Native x, Native y, Lanes<I...>) {
  return __builtin_shufflevector(x, y, (kFirst + I * kStep)...);
}

/// Each lane from kFirst twice, which widens a mask.
template <int kFirst, class Native, int... I>
FN auto doubled(Native x, Lanes<I...>) {
  return __builtin_shufflevector(x, x, (kFirst + I / 2)...);
}

/// The low 32 bits of each 64-bit lane.
template <class T>
FN V<i32> low_words(V<T> x) {
  using Words = typename NativeOf<i32, sizeof(typename V<T>::Native) / 4>::Type;
  if constexpr (kIsWide<T>) {
    return shuffle<0, 2>((Words)x.low, (Words)x.high, AllLanes<kLanes>{});
  } else {
    return shuffle<0, 2>((Words)x.lanes, (Words)x.lanes, AllLanes<kLanes>{});
  }
}

template <class To, class From>
FN V<To> reinterpret(V<From> x) {
  using Native = typename V<To>::Native;
  if constexpr (kIsWide<From>) {
    return {(Native)x.low, (Native)x.high};
  } else {
    return (Native)x.lanes;
  }
}

template <class To, class From>
FN V<To> cast(V<From> x) {
  using Native = typename V<To>::Native;
  if constexpr (sizeof(LaneOf<From>) == 8 && sizeof(LaneOf<To>) < 8 && !kIsReal<From> && !kIsReal<To>) {
    return __builtin_convertvector(low_words(x).lanes, Native);
  } else if constexpr (kIsWide<From> && kIsWide<To>) {
    return {__builtin_convertvector(x.low, Native), __builtin_convertvector(x.high, Native)};
  } else if constexpr (kIsWide<From>) {
    using Half = typename NativeOf<LaneOf<To>, kLanes / 2>::Type;
    return shuffle<0, 1>(__builtin_convertvector(x.low, Half), __builtin_convertvector(x.high, Half),
                         AllLanes<kLanes>{});
  } else if constexpr (kIsWide<To>) {
    const auto whole = __builtin_convertvector(x.lanes, typename NativeOf<To, kLanes>::Type);
    return {shuffle<0, 1>(whole, whole, AllLanes<kLanes / 2>{}),
            shuffle<kLanes / 2, 1>(whole, whole, AllLanes<kLanes / 2>{})};
  } else {
    return __builtin_convertvector(x.lanes, Native);
  }
}

/// A comparison's result, at the width of a V<bool>.
template <class Mask>
FN V<bool> as_bools(Mask mask) {
  if constexpr (2 * sizeof mask == sizeof(V<bool>) && sizeof mask[0] == 4) {
    return (V<bool>::Native)doubled<0>(mask, AllLanes<2 * kLanes>{});
  } else {
    return __builtin_convertvector(mask, V<bool>::Native);
  }
}

#define POSTLUDE_ARITHMETIC(op)                  \
  template <class T>                             \
  FN V<T> operator op(V<T> x, V<T> y) {          \
    if constexpr (kIsWide<T>) {                  \
      return {x.low op y.low, x.high op y.high}; \
    } else {                                     \
      return x.lanes op y.lanes;                 \
    }                                            \
  }
#define POSTLUDE_COMPARISON(op)                                                          \
  template <class T>                                                                     \
  FN V<bool> operator op(V<T> x, V<T> y) {                                               \
    if constexpr (kIsWide<T>) {                                                          \
      using Mask = typename V<SignedLike<T>>::Native;                                    \
      return cast<bool>(V<SignedLike<T>>(Mask(x.low op y.low), Mask(x.high op y.high))); \
    } else {                                                                             \
      return as_bools(x.lanes op y.lanes);                                               \
    }                                                                                    \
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
  if constexpr (kIsWide<T>) {
    return {-x.low, -x.high};
  } else {
    return -x.lanes;
  }
}

template <class T>
FN V<T> where(V<bool> condition, V<T> x, V<T> y) {
  using Mask = typename V<SignedLike<LaneOf<T>>>::Native;
  if constexpr (kIsWide<T>) {
    return {(Mask)doubled<0>(condition.lanes, AllLanes<kLanes>{}) < 0 ? x.low : y.low,
            (Mask)doubled<kLanes / 2>(condition.lanes, AllLanes<kLanes>{}) < 0 ? x.high : y.high};
  } else {
    return cast<SignedLike<LaneOf<T>>>(condition).lanes ? x.lanes : y.lanes;
  }
}

template <class T>
FN V<T> load_whole(const void* address) {
  using Native = typename V<T>::Native;
  using Unaligned = typename NativeOf<T, sizeof(Native) / sizeof(T)>::Unaligned;
  const Unaligned* const memory = static_cast<const Unaligned*>(address);  // `auto` would drop the attributes
  if constexpr (kIsWide<T>) {
    return {Native(memory[0]), Native(memory[1])};
  } else {
    return Native(*memory);
  }
}

template <class T>
FN void store_whole(void* address, V<T> x) {
  using Unaligned = typename NativeOf<T, sizeof(typename V<T>::Native) / sizeof(T)>::Unaligned;
  if constexpr (kIsWide<T>) {
    static_cast<Unaligned*>(address)[0] = x.low;
    static_cast<Unaligned*>(address)[1] = x.high;
  } else {
    *static_cast<Unaligned*>(address) = x.lanes;
  }
}

template <class T, class Function>
FN V<T> each_lane(Function function) {
  V<T> result;
  if constexpr (kIsWide<T>) {
    for (int lane = 0; lane < kLanes / 2; ++lane) result.low[lane] = function(lane);
    for (int lane = 0; lane < kLanes / 2; ++lane) result.high[lane] = function(kLanes / 2 + lane);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) result.lanes[lane] = function(lane);
  }
  return result;
}

template <class T, int kFirst, int... I>
FN auto numbers_from(Lanes<I...>) {
  return typename V<T>::Native{(kFirst + I)...};
}

template <class T = i32>
FN V<T> lane_numbers() {
  if constexpr (kIsWide<T>) {
    return {numbers_from<T, 0>(AllLanes<kLanes / 2>{}), numbers_from<T, kLanes / 2>(AllLanes<kLanes / 2>{})};
  } else {
    return numbers_from<T, 0>(AllLanes<kLanes>{});
  }
}

template <int kDistance, class Native, int... I>
FN Native swapped(Native x, Lanes<I...>) {
  return __builtin_shufflevector(x, x, (I ^ kDistance)...);
}

/// Combines all lanes in a fixed order, and leaves the result in each.
template <int kDistance = kLanes / 2, class T, class Combine>
FN V<T> across_lanes(V<T> x, Combine combine) {
  if constexpr (kDistance == 0) {
    return V<T>(x[0]);
  } else if constexpr (!kIsWide<T>) {
    return across_lanes<kDistance / 2>(combine(x, V<T>(swapped<kDistance>(x.lanes, AllLanes<kLanes>{}))), combine);
  } else if constexpr (kDistance == kLanes / 2) {
    return across_lanes<kDistance / 2>(combine(x, V<T>(x.high, x.low)), combine);
  } else {
    return across_lanes<kDistance / 2>(combine(x, V<T>(swapped<kDistance>(x.low, AllLanes<kLanes / 2>{}), x.high)),
                                       combine);
  }
}

template <class T>
FN T sum_of_lanes(V<T> x) {
  return across_lanes(x, [](V<T> a, V<T> b) ALWAYS_INLINE { return a + b; })[0];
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
