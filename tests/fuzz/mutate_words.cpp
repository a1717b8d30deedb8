// Changes of single bytes seldom get past a parser, so half of the mutations swap a whole number or name for another.

#include <array>
#include <cctype>
#include <cstring>
#include <random>

#include "frontend/language/functions.hpp"

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t capacity);

namespace {

constexpr auto kNumbers = std::to_array<std::string_view>({"0", "1", "-1", "2", "-3", "8", "4096", "2147483648",
                                                           "3037000500", "4611686018427387904", "9223372036854775807",
                                                           "(-9223372036854775807 - 1)", "1e308", "0.0"});

bool in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

std::string_view word_around(std::string_view text, std::size_t at) {
  std::size_t start = at;
  std::size_t end = at;
  while (start > 0 && in_word(text[start - 1])) --start;
  while (end < text.size() && in_word(text[end])) ++end;
  return text.substr(start, end - start);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity, unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || random() % 2 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string_view text(data, size);
  const std::string_view old = word_around(text, random() % size);
  const auto& functions = postlude::language::functions();
  const bool is_number = !old.empty() && std::isdigit(static_cast<unsigned char>(old[0])) != 0;
  const std::string_view fresh = is_number ? kNumbers.at(random() % kNumbers.size())
                                 : postlude::language::function_named(old) != nullptr
                                     ? functions[random() % functions.size()].name
                                     : word_around(text, random() % size);
  const std::string changed = std::string(text).replace(old.data() - data, old.size(), fresh).substr(0, capacity);
  std::memcpy(data, changed.data(), changed.size());
  return changed.size();
}
