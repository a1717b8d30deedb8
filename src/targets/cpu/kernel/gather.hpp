#pragma once

// A generated kernel tells its mainloop where an operand's gathered rows are by a table of their offsets, in bytes. It
// fills the table for each tile, and checks the indices as it does.

#include "targets/cpu/kernel/vector.hpp"

/// What the table counts: nothing, the rows of A, or the elements along K.
enum class Gather { none, lines, k };

/// The offset of a row that is masked, and so is zero. A mainloop only meets it along K.
constexpr i64 kMaskedRow = -(i64(1) << 62);

template <class T>
FN const T* moved_by(const T* address, i64 bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<u64>(address) + bytes);
}

/// Writes a whole vector of offsets, so a table needs room for that.
FN void store_offsets(i64* offsets, V<i64> elements, V<bool> is_read, i64 element_bytes) {
  store_whole(offsets, where(is_read, elements * V<i64>(element_bytes), V<i64>(kMaskedRow)));
}

/// Points the masked rows of A at a row of zeros, so that register tiles can read every row in place.
FN void redirect_masked_rows(i64* offsets, i64 rows, const void* a, char* zeros, i64 row_bytes) {
  for (i64 row = 0; row < rows; ++row) {
    if (offsets[row] != kMaskedRow) continue;
    offsets[row] = reinterpret_cast<u64>(zeros) - reinterpret_cast<u64>(a);
    __builtin_memset(zeros, 0, row_bytes);
    row_bytes = 0;
  }
}
