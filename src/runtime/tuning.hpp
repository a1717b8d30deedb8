#pragma once

#include "runtime/compilation.hpp"

namespace postlude::runtime {

/// Compiles the fastest of a GPU request's likeliest schedules. The winner is remembered on disk, for the card and for
/// sizes within a factor of two. It synchronises, never writes to an input, and does nothing under graph capture.
Compiled compile_tuned(const Request& request, const SampleCall& call);

/// The request with the schedule that tuning found for it, if it asks for tuning and there is one.
Request as_last_tuned(Request request);

}  // namespace postlude::runtime
