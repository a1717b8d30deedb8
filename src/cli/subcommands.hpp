#pragma once

#include "cli/command.hpp"
#include "cli/json.hpp"

namespace postlude::cli {

/// What a subcommand has to say, for people and for --json.
struct Outcome {
  std::string text;
  Json::Members json{};
  Status status = Status::Success;
};

Outcome run(const Invocation& invocation);
Outcome explain(const Invocation& invocation);
Outcome emit(const Invocation& invocation);
Outcome draw(const Invocation& invocation);
Outcome bench(const Invocation& invocation);

}  // namespace postlude::cli
