#pragma once

#include <string_view>

#include "postlude/error.hpp"
#include "support/invariant.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

/// Runs `work`, which may refuse its input. Any other exception ends the fuzzing, as a crash or a timeout does.
template <class Work>
int allowing_refusal(Work work) {
  try {
    work();
  } catch (const postlude::Error& error) {
    for (const std::string_view line : postlude::split_at(error.what(), '\n'))
      postlude::expect(postlude::printable(line) == line, "an error has no control characters");
  }
  return 0;
}
