#pragma once

// Single instructions that the compiler's vector types cannot express. They are assembly because g++ and clang name
// their builtins differently, and <immintrin.h> takes a second to compile.

#include "targets/cpu/kernel/vector.hpp"

#include "codegen/kernel/formats.hpp"

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define POSTLUDE_AVX512
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

/// AddressSanitizer cannot see into assembly, so the bytes that a masked instruction takes are also read plainly.
FN void show_to_sanitizer(const void* address, int bytes) {
#if defined(__SANITIZE_ADDRESS__)
  for (int byte = 0; byte < bytes; ++byte) static_cast<const volatile char*>(address)[byte];
#endif
}

/// Loads the first `bytes` of a vector and zeros the rest. Returns false if there is no instruction for that.
template <class T>
FN bool load_bytes(V<T>& x, const void* address, int bytes) {
  show_to_sanitizer(address, least(bytes, sizeof x));
  const auto* const memory = static_cast<const char(*)[sizeof x]>(address);
#if defined(POSTLUDE_AVX512)
  if constexpr (!kIsWide<T> && sizeof x >= 16) {
    asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(x.lanes) : "m"(*memory), "Yk"(bytes < 64 ? (1ULL << bytes) - 1 : ~0ULL));
    return true;
  }
#elif defined(__AVX2__)
  if constexpr (!kIsWide<T> && sizeof x == 32 && sizeof(T) >= 4) {
    typedef i32 Mask __attribute__((vector_size(32)));
    if (bytes % 4 != 0) return false;
    asm("vmaskmovps %1, %2, %0" : "=x"(x.lanes) : "m"(*memory), "x"(Mask{0, 4, 8, 12, 16, 20, 24, 28} < bytes));
    return true;
  }
#endif
  return false;
}

/// The same for a store. AVX2's masked store is left out, as AMD's processors run it as a long microcoded sequence.
template <class T>
FN bool store_bytes(void* address, int bytes, V<T> x) {
  show_to_sanitizer(address, least(bytes, sizeof x));
#if defined(POSTLUDE_AVX512)
  if constexpr (!kIsWide<T> && sizeof x >= 16) {
    asm("vmovdqu8 %1, %0%{%2%}"
        : "+m"(*static_cast<char(*)[sizeof x]>(address))
        : "v"(x.lanes), "Yk"(bytes < 64 ? (1ULL << bytes) - 1 : ~0ULL));
    return true;
  }
#endif
  return false;
}

// These give `y` if either is NaN. The compiler misses the instruction when one of them is a constant.
#if defined(__AVX2__)
#define POSTLUDE_EXTREME(name, instruction, op)                                      \
  template <class T>                                                                 \
  FN V<T> name(V<T> x, V<T> y) {                                                     \
    if constexpr (!kIsWide<T> && sizeof x == kRegisterBytes && sizeof(T) == 4) {     \
      asm(instruction "ps %2, %1, %0" : "=v"(y.lanes) : "v"(x.lanes), "v"(y.lanes)); \
    } else if constexpr (!kIsWide<T> && sizeof x == kRegisterBytes) {                \
      asm(instruction "pd %2, %1, %0" : "=v"(y.lanes) : "v"(x.lanes), "v"(y.lanes)); \
    } else {                                                                         \
      y = where(x op y, x, y);                                                       \
    }                                                                                \
    return y;                                                                        \
  }
#else
#define POSTLUDE_EXTREME(name, instruction, op) \
  template <class T>                            \
  FN V<T> name(V<T> x, V<T> y) {                \
    return where(x op y, x, y);                 \
  }
#endif
POSTLUDE_EXTREME(larger_or_second, "vmax", >)
POSTLUDE_EXTREME(smaller_or_second, "vmin", <)

template <class Bool>
FN bool any(V<Bool> x) {
#if defined(POSTLUDE_AVX512)
  if constexpr (sizeof x == 64) {
    u16 mask;
    asm("vptestmd %1, %1, %0" : "=k"(mask) : "v"(x.lanes));
    return mask != 0;
  }
#elif defined(__AVX2__)
  if constexpr (sizeof x == 32) {
    int mask;
    asm("vmovmskps %1, %0" : "=r"(mask) : "x"(x.lanes));
    return mask != 0;
  }
#endif
  return sum_of_lanes(V<typename V<Bool>::Lane>(x.lanes)) != 0;
}

/// Hides from the compiler how a vector was computed, at no cost if it fills one of the processor's registers.
template <class Native>
FN Native opaque(Native x) {
#if defined(__AVX512F__)
#define POSTLUDE_VECTOR_REGISTER "+v"
  constexpr int kWidestBytes = 64;
#elif defined(__AVX__)
#define POSTLUDE_VECTOR_REGISTER "+x"
  constexpr int kWidestBytes = 32;
#elif defined(__aarch64__)
#define POSTLUDE_VECTOR_REGISTER "+w"
  constexpr int kWidestBytes = 16;
#elif defined(__SSE2__)
#define POSTLUDE_VECTOR_REGISTER "+x"
  constexpr int kWidestBytes = 16;
#else
#define POSTLUDE_VECTOR_REGISTER "+m"
  constexpr int kWidestBytes = 0;
#endif
  if constexpr (sizeof x >= 16 && sizeof x <= kWidestBytes) {
    asm("" : POSTLUDE_VECTOR_REGISTER(x));
  } else {
    asm("" : "+m"(x));
  }
  return x;
}

template <class T>
FN V<T> opaque(V<T> x) {
  if constexpr (kIsWide<T>) {
    return {opaque(x.low), opaque(x.high)};
  } else {
    return opaque(x.lanes);
  }
}

// Changes of width, which g++ would make by halves, and float16, which x86 converts in one step.
#if defined(__AVX2__) && defined(__F16C__)
#define POSTLUDE_CONVERSION(name, To, From, instruction, otherwise)        \
  template <class T = From>                                                \
  FN V<To> name(V<T> x) {                                                  \
    if constexpr (kLanes >= 8 && kLanes * sizeof(f32) <= kRegisterBytes) { \
      V<Either<kSame<T, From>, To, T>> y;                                  \
      asm(instruction " %1, %0" : "=v"(y.lanes) : "v"(x.lanes));           \
      return y;                                                            \
    } else {                                                               \
      return otherwise;                                                    \
    }                                                                      \
  }
POSTLUDE_CONVERSION(zero_extended, u32, u16, "vpmovzxwd", cast<u32>(x))
POSTLUDE_CONVERSION(from_half, f32, u16, "vcvtph2ps", decode<f16>(cast<u32>(x)))
POSTLUDE_CONVERSION(to_half, u16, f32, "vcvtps2ph $0,", cast<u16>(encode<f16>(x)))

template <>
FN V<f32> widen<bf16>(V<u16> x) {
  return decode<bf16>(zero_extended(x));
}
template <>
FN V<f32> widen<f16>(V<u16> x) {
  return from_half(x);
}
template <>
FN V<u16> narrow<f16, f32>(V<f32> x) {
  return to_half(x);
}
#endif

// bfloat16 has float32's exponent, so the sign can be rounded along with the rest.
template <>
FN V<u16> narrow<bf16, f32>(V<f32> x) {
  using U = V<u32>;
  const U bits = reinterpret<u32>(x);
  return cast<u16>(where(x != x, U(0x7FFF), (bits + U(0x7FFF) + ((bits >> U(16)) & U(1))) >> U(16)));
}
