#pragma once

#include <string.h>

namespace {

using i64 = long long;

/// An address, or the bits of a number.
using Argument = unsigned long long;

template <class T>
Argument as_argument(T value) {
  static_assert(sizeof value == sizeof(Argument), "addresses have 64 bits");
  Argument argument;
  memcpy(&argument, &value, sizeof argument);
  return argument;
}

template <class T>
void fill_in(T& field, Argument argument) {
  memcpy(&field, &argument, sizeof argument);
}

}  // namespace
