#pragma once

#include "cli/command.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::cli {

/// The value of a flag that takes one of some words. The first is the default.
template <class Meaning>
Meaning choice(const Invocation& invocation, const std::string& flag,
               const std::vector<std::pair<std::string, Meaning>>& choices) {
  const std::string given = invocation.value(flag, choices[0].first);
  for (const auto& [word, meaning] : choices) {
    if (word == given) return meaning;
  }
  const std::string words = join(choices, ", ", [](const auto& known) { return known.first; });
  throw ArgumentError(text_of(flag, " is one of ", words, ", and not '", given, "'"));
}

/// The value of a flag that takes a number from zero to `most`, if it was given.
template <class Number>
std::optional<Number> amount(const Invocation& invocation, const std::string& flag, Number most) {
  if (!invocation.has(flag)) return std::nullopt;
  const std::optional<Number> number = number_from<Number>(invocation.value(flag));
  if (number && *number >= 0 && *number <= most) return number;
  throw ArgumentError(text_of(flag, " is a number from 0 to ", most, ", and not '", invocation.value(flag), "'"));
}

}  // namespace postlude::cli
