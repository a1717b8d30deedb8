#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

/// The `postlude` command. Its flags are described once, here, and two thin front ends read them: main.cpp, with
/// CLI11, and Python's `postlude.__main__`, with argparse, because PyPI has no CLI11 for `pip install` to build with.
namespace postlude::cli {

struct Flag {
  std::vector<std::string> names;  // such as -o and --output; the last one is its key in an invocation
  std::string value_name;          // empty if it takes no value
  std::string help;
};

struct Subcommand {
  std::string name;
  std::string summary;
  std::string footer;
  std::vector<Flag> flags;
};

struct Usage {
  std::string version;
  std::string summary;
  std::string footer;
  Flag function;      // the first positional argument of every subcommand
  Flag declarations;  // the rest
  std::vector<Subcommand> subcommands;
};

const Usage& usage();

struct Invocation {
  std::string subcommand;
  std::string function;
  std::vector<std::string> declarations;
  std::map<std::string, std::string> flags;  // those that were given

  bool has(const std::string& flag) const { return flags.contains(flag); }
  std::string value(const std::string& flag, const std::string& fallback = "") const {
    return has(flag) ? flags.at(flag) : fallback;
  }
};

enum class Status : std::uint8_t { Success, Disagreement, BadArgument, Unsupported, TargetFailure, InternalError };

/// Prints the outcome, or the error.
Status execute(const Invocation& invocation);

}  // namespace postlude::cli
