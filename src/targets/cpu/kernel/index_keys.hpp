#pragma once

// What a scatter needs to know about its keys; see `KeyIndex` in src/lowering/stage.hpp. A negative key is left out.

#include "codegen/kernel/types.hpp"

/// A counting sort, which is stable. `ranges` has a start and an end for each key.
static void sort_by_key(const i32* keys, i64 count, i64 key_count, i32* ranges, i32* order) {
  for (i64 i = 0; i < 2 * key_count; ++i) ranges[i] = 0;
  for (i64 i = 0; i < count; ++i) {
    if (keys[i] >= 0) ++ranges[2 * i64(keys[i]) + 1];
  }
  i32 start = 0;
  for (i64 key = 0; key < key_count; ++key) {
    const i32 size = ranges[2 * key + 1];
    ranges[2 * key] = ranges[2 * key + 1] = start;
    start += size;
  }
  for (i64 i = 0; i < count; ++i) {
    if (keys[i] >= 0) order[ranges[2 * i64(keys[i]) + 1]++] = i32(i);
  }
}

static void find_last_writers(const i32* keys, i64 count, i64 key_count, i32* writers) {
  for (i64 key = 0; key < key_count; ++key) writers[key] = -1;
  for (i64 i = 0; i < count; ++i) {
    if (keys[i] >= 0) writers[keys[i]] = i32(i);
  }
}
