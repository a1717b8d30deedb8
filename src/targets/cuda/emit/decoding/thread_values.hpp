#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "codegen/code.hpp"

namespace postlude::codegen::cuda {

/// Names the numbers that a decoder needs and that differ between threads, and its reads of shared memory. It is given
/// each number for every thread, and so needs no formula: any order of fields in a word is just another table.
class ThreadValues {
 public:
  using Function = std::function<std::uint32_t(int thread)>;

  explicit ThreadValues(int threads) : threads_(threads) {}

  /// A literal, or a member that holds the thread's own number. Equal tables share a member.
  std::string number(const Function& function);

  /// The word that holds a byte of shared memory, whose offset `byte_of` gives from the address `base`. Unless an
  /// earlier read has it, this prints to `reads` the widest read in which it has the same place for all threads.
  std::string word(Code& reads, std::string_view base, const Function& byte_of);

  /// Prints the members, and the struct's constructor.
  void emit_members(Code& code, std::string_view type) const;

 private:
  using Table = std::vector<std::uint32_t>;

  Table tabulate(const Function& function) const;
  std::string name_of(Table table);

  int threads_;
  std::map<Table, int> members_;
  std::map<std::string, int> reads_;  // by their expressions
};

}  // namespace postlude::codegen::cuda
