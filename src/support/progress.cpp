#include "support/progress.hpp"

#include <unistd.h>

#include <cstdio>

#include "support/text.hpp"

namespace postlude {
namespace {

constexpr std::chrono::seconds kPatience{2};

std::string line_of(std::string_view task, int done, int steps) {
  return text_of("postlude: ", task, ", ", done, " of ", steps);
}

}  // namespace

void Progress::advance() {
  const int done = ++done_;
  if (done == steps_ || std::chrono::steady_clock::now() - start_ < kPatience || ::isatty(STDERR_FILENO) == 0) return;
  is_shown_ = true;
  std::fputs(("\r" + line_of(task_, done, steps_)).c_str(), stderr);
}

Progress::~Progress() {
  if (is_shown_) std::fprintf(stderr, "\r%*s\r", static_cast<int>(line_of(task_, steps_, steps_).size()), "");
}

}  // namespace postlude
