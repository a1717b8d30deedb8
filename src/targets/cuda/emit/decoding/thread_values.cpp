#include "targets/cuda/emit/decoding/thread_values.hpp"

#include <algorithm>

#include "support/numeric.hpp"

namespace postlude::codegen::cuda {

ThreadValues::Table ThreadValues::tabulate(const Function& function) const {
  Table table(threads_);
  for (int thread = 0; thread < threads_; ++thread) table[thread] = function(thread);
  return table;
}

// A table that repeats, as from one warp to the next, is cut down to one period. A constant one becomes a literal.
std::string ThreadValues::name_of(Table table) {
  for (const int period : {1, 4, 32}) {
    if (period < length(table) && std::equal(table.begin() + period, table.end(), table.begin())) table.resize(period);
  }
  if (table.size() == 1) return text_of("0x", std::hex, table[0]);
  return text_of("own", members_.try_emplace(std::move(table), length(members_)).first->second);
}

std::string ThreadValues::number(const Function& function) { return name_of(tabulate(function)); }

std::string ThreadValues::word(Code& reads, std::string_view base, const Function& byte_of) {
  Table bytes = tabulate(byte_of);
  const auto has_one_place = [&](std::uint32_t size) {
    return std::ranges::all_of(bytes, [&](std::uint32_t byte) { return byte % size / 4 == bytes[0] % size / 4; });
  };
  const std::uint32_t size = has_one_place(16) ? 16 : has_one_place(8) ? 8 : 4;
  const std::uint32_t place = bytes[0] % size / 4;
  // What all threads have in common becomes the instruction's own offset, so that many reads share a register.
  const std::uint32_t least = std::ranges::min(bytes) / size * size;
  for (std::uint32_t& byte : bytes) byte = byte / size * size - least;
  const std::string read = fill_in("read_shared<$, $>($ + $)", size == 4 ? "u32" : text_of("uint", size / 4), least,
                                   base, name_of(std::move(bytes)));
  const auto [entry, fresh] = reads_.try_emplace(read, length(reads_));
  if (fresh) reads.line("const auto read$ = $;", entry->second, read);
  return text_of("read", entry->second, size == 4 ? "" : text_of(".", std::string_view("xyzw")[place]));
}

void ThreadValues::emit_members(Code& code, std::string_view type) const {
  for (int member = 0; member < length(members_); ++member) code.line("u32 own$;", member);
  code.open("FN explicit $(int warp)", type);
  // A table outside any function would have to be declared to the host too, which sees none of an exported kernel.
  code.open("static const u32 kThreadValues[] =");
  for (const auto& [table, member] : members_) code.line("$,", join(table, ","));
  code.close(";");
  code.line("const u32 thread = 32 * warp + lane();");
  int first = 0;
  for (const auto& [table, member] : members_) {
    code.line("own$ = kThreadValues[$ + thread % $];", member, first, table.size());
    first += length(table);
  }
  code.close();
}

}  // namespace postlude::codegen::cuda
