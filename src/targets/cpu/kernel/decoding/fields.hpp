#pragma once

// Reads a weight's fields. The generator defines the tables of schedule/decoder.hpp, which say where they lie.

#include "targets/cpu/kernel/decoding/factors.hpp"
#include "targets/cpu/kernel/decoding/numbers.hpp"

constexpr int kPeriod = sizeof kOffsets / sizeof *kOffsets;
constexpr int kRowPeriod = sizeof kRowOffsets / sizeof *kRowOffsets;
constexpr int kUnit = sizeof kOrder / sizeof *kOrder;
constexpr int kUnitVectors = kUnit / kLanes;
constexpr int kWordBits = 8 * kWordBytes;
constexpr bool kIsScattered = kWindowWords == 0;

constexpr bool rows_share_words() {
  for (const i64 offset : kRowOffsets) {
    if (offset % kWordBits != 0) return true;
  }
  return false;
}
constexpr bool kRowsShareWords = rows_share_words();

/// Where a row's fields start: `shift` bits into the words at `bytes`.
struct Row {
  Row() = default;
  FN Row(const Weight& weight, u64 row) : Row(weight, row / kRowPeriod, row % kRowPeriod) {}
  FN Row(const Weight& weight, i64 period, int phase)
      : bytes(weight.fields + period * weight.row_period_bytes + kRowOffsets[phase] / kWordBits * kWordBytes),
        shift(kRowsShareWords ? kRowOffsets[phase] % kWordBits : 0) {}

  const u8* bytes;
  u32 shift;
};

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

template <class Body, int... I>
FN void for_each_index(Lanes<I...>, Body body) {
  (body(Index<I>{}), ...);
}

/// Calls `body` with the `Index` of each vector of a unit.
template <class Body>
FN void for_each_vector_of_unit(Body body) {
  for_each_index(AllLanes<kUnitVectors>{}, body);
}

/// The piece of its window that a lane gets. Where a shuffle is needed anyway, taking half of a word saves a shift.
constexpr int kPieceBits = kWindowWords == 2 && !kRowsShareWords ? 16 : kWordBits;

/// A vector that is filled with copies of a T in memory, which takes no shuffle.
template <class T>
FN auto broadcast(const u8* address) {
  T bits;
  __builtin_memcpy(&bits, address, sizeof bits);
  return typename NativeOf<T, kLanes * 4 / sizeof(T)>::Type{} + bits;
}

/// Each 16 bytes of the result come from the same 16 of `copies`, since that is the cheapest kind of shuffle.
template <int kVector, class Copies, int... I>
FN V<u32> pick_halves(Copies copies, Lanes<I...>) {
  const auto halves = (typename NativeOf<u16, 2 * kLanes>::Type) copies;
  return (V<u32>::Native)__builtin_shufflevector(halves, halves,
                                                 (I / 8 * 8 + kFieldStarts[kVector * kLanes + I / 2] / 16)...);
}

/// Gives each lane of one of a unit's vectors the piece that holds its field.
template <int kVector, int... I>
FN V<u32> load_pieces(const u8* unit, Lanes<I...>) {
  const u8* const window = unit + kWindowStarts[kVector];
  if constexpr (kWordBytes < 4) {
    using Narrow = Either<kWordBytes == 1, u8, u16>;
    return reinterpret<u32>(widen<Narrow>(load_whole<Narrow>(window)));
  } else if constexpr (kWindowWords == 1) {
    return broadcast<u32>(window);
  } else if constexpr (kPieceBits == 16) {
    return pick_halves<kVector>(broadcast<u64>(window), AllLanes<2 * kLanes>{});
  } else {
    using Window = NativeOf<u32, kIsScattered ? kLanes : kWindowWords>;
    const typename Window::Type words = *reinterpret_cast<const typename Window::Unaligned*>(window);
    return __builtin_shufflevector(words, words, (kFieldStarts[kVector * kLanes + I] / 32)...);
  }
}

template <int kVector, int... I>
FN V<u32> shifts_of(Lanes<I...>) {
  return V<u32>::Native{u32(kFieldStarts[kVector * kLanes + I] % kPieceBits)...};
}

/// The numbers, plus `offset`, of one vector of a whole unit. `shift` is the row's. If it `kIsConstant`, it costs no
/// instruction.
template <int kVector, bool kIsConstant = false>
FN V<f32> read_numbers(const u8* unit, u32 shift, const Table& table, V<f32> offset) {
  constexpr AllLanes<kLanes> kAll;
  if constexpr (kFieldBits == 8 && kWordBytes == 1) {
    constexpr int kEven = kVector / 2 * 2, kOdd = kEven + 1 < kUnitVectors ? kEven + 1 : kEven;
    constexpr bool kIsPaired = kWindowStarts[kOdd] == kWindowStarts[kEven] + kLanes;
    return numbers_of_bytes < kIsPaired ? kVector % 2 : -1 > (unit + kWindowStarts[kVector]) + offset;
  } else if constexpr (kIsConstant || !kRowsShareWords) {
    const V<u32> shifts = shifts_of<kVector>(kAll) + V<u32>(kRowsShareWords ? shift : 0);
    return numbers_in(load_pieces<kVector>(unit, kAll), shifts, table, offset);
  } else {
    return numbers_in(load_pieces<kVector>(unit, kAll) >> V<u32>(shift), shifts_of<kVector>(kAll), table, offset);
  }
}

/// Decodes the unit that starts at the position `first`, in kOrder, by reading one field at a time. This is for a unit
/// that the row's end cuts short, which gets zeros, and for fields that are too scattered to load together.
static NEVER_INLINE void decode_by_fields(const Weight& weight, Row row, const f32* factors, u64 first, f32* values) {
  const Table table(weight.table);
  const u64 end = weight.positions;
  ROLLED for (int vector = 0; vector < kUnit; vector += kLanes) {
    u32 codes[kLanes];
    ROLLED for (int lane = 0; lane < kLanes; ++lane) {
      const u64 position = least(first + kOrder[vector + lane], end - 1);
      const u64 bit = kOffsets[position % kPeriod] + row.shift;
      codes[lane] = row.bytes[position / kPeriod * weight.period_bytes + bit / 8] >> bit % 8;
    }
    const Factors own(factors, first + vector);
    const V<f32> all = own.apply(numbers_in(load_whole<u32>(codes), V<u32>(0), table, own.offset));
    const V<bool> is_inside = load_whole<i32>(kOrder + vector) < V<i32>(least(end - first, kUnit));
    store_whole(values + vector, where(is_inside, all, V<f32>(0)));
  }
}

/// The position at which the units that `read_numbers` can take come to an end.
FN u64 end_of_whole_units(const Weight& weight) { return kIsScattered ? 0 : weight.positions / kUnit * kUnit; }
