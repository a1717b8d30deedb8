#pragma once

#include <stdexcept>

namespace postlude {

/// The base of every error that a caller can cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The function does something that Postlude cannot compile.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// A call's arguments are wrong.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A compiler, driver or device is missing or has failed.
class TargetError : public Error {
 public:
  using Error::Error;
};

}  // namespace postlude
