#include "targets/cpu/schedule/prologue.hpp"

#include "lowering/top_k.hpp"

namespace postlude::codegen::cpu {
namespace {

constexpr int64_t kMostElements = 1 << 16;  // in each stage
constexpr int kMostValues = 256;            // in all, since the kernel must still compile quickly

}  // namespace

void choose_prologue(lowering::Lowering& lowering) {
  if (!lowering.may_have_prologue) return;
  int count = 0;
  int values = 0;
  for (auto stage = lowering.before.rbegin(); stage != lowering.before.rend(); ++stage, ++count) {
    values += stage->program.value_count();
    if (stage->key_index || lowering::has_lists(stage->program) || values > kMostValues ||
        stage->point_count() * stage->most_terms() > kMostElements)
      break;
  }
  begin_prologue(lowering, count);
}

}  // namespace postlude::codegen::cpu
