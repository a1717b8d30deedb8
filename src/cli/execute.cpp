#include <iostream>

#include "cli/subcommands.hpp"
#include "postlude/error.hpp"
#include "support/warnings.hpp"

namespace postlude::cli {
namespace {

Outcome failed(Status status, std::string_view kind, std::string_view message) {
  std::cerr << "postlude: " << message << "\n";
  return {"", {{"error", Json::object({{"kind", kind}, {"message", message}})}}, status};
}

Outcome attempt(const Invocation& invocation) try {
  const std::map<std::string, Outcome (*)(const Invocation&)> subcommands = {
      {"run", run}, {"explain", explain}, {"emit", emit}, {"draw", draw}, {"bench", bench}};
  return subcommands.at(invocation.subcommand)(invocation);
} catch (const ArgumentError& error) {
  return failed(Status::BadArgument, "argument", error.what());
} catch (const UnsupportedError& error) {
  return failed(Status::Unsupported, "unsupported", error.what());
} catch (const TargetError& error) {
  return failed(Status::TargetFailure, "target", error.what());
} catch (const std::bad_alloc&) {
  return failed(Status::TargetFailure, "target", "there is not enough memory for arrays of these sizes");
} catch (const std::exception& error) {
  return failed(Status::InternalError, "internal", error.what());
}

}  // namespace

Status execute(const Invocation& invocation) {
  const Outcome outcome = attempt(invocation);
  for (const std::string& warning : take_warnings()) std::cerr << "postlude: " << warning << "\n";
  std::cout << (invocation.has("--json") ? Json::object(outcome.json).text() + "\n" : outcome.text) << std::flush;
  return std::cout ? outcome.status : failed(Status::BadArgument, "argument", "cannot write standard output").status;
}

}  // namespace postlude::cli
