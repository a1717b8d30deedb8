#pragma once

#include <string.h>

namespace {

using i64 = long long;

/// An address, or the bits of a number.
using Word = unsigned long long;

template <class T>
Word word_of(T value) {
  static_assert(sizeof value == sizeof(Word), "addresses have 64 bits");
  Word word;
  memcpy(&word, &value, sizeof word);
  return word;
}

template <class T>
void fill_in(T& field, Word word) {
  memcpy(&field, &word, sizeof word);
}

}  // namespace
