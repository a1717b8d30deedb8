#pragma once

#include "runtime/compilation.hpp"

namespace postlude::runtime {

/// A GPU request, with the fastest of its likeliest schedules. The winner is remembered on disk, for the card and for
/// sizes within a factor of two. It synchronises and never writes to an input. Under graph capture it cannot time
/// anything, and may give nothing.
std::optional<Request> tune(const Request& request, const SampleCall& call);

/// The request with the schedule that tuning found for it, if it asks for tuning and there is one.
Request as_last_tuned(Request request);

}  // namespace postlude::runtime
