#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef POSTLUDE_STATUS_DEFINED
#define POSTLUDE_STATUS_DEFINED
typedef enum postlude_status {
  POSTLUDE_OK = 0,
  POSTLUDE_BAD_SIZE = 1,       // m is out of range; nothing was written
  POSTLUDE_BAD_POINTER = 2,    // a tensor is null, misaligned or not where the header says; nothing was written
  POSTLUDE_BAD_WORKSPACE = 3,  // it is null, misaligned or too small; nothing was written
  POSTLUDE_TARGET_ERROR = 4,   // the GPU is missing, of another kind or has failed, or the host is out of memory
  POSTLUDE_BAD_DATA = 5        // on the CPU, an index or label is out of bounds, or an integer is divided by zero
} postlude_status;
#endif
