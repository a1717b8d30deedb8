#pragma once

// Each plan is for an exact number of rows. A call walks down its m rows in chunks, each the largest that has a plan.
// Reductions across rows keep running totals at the start of the workspace, in two copies that chunks write in turn.
// The generator defines kNumbers, and a host header defines Launcher.

#include "export/native/kernel/words.hpp"

namespace {

struct Chunk {
  Launcher& launcher;
  const Word* words;  // the call's tensors and numbers
  i64 m;
  i64 first_row;
  Word old_totals, new_totals, finished_totals;
  Word workspace;
};

/// Plans that differ only in their numbers share a function.
struct Plan {
  i64 rows;
  i64 workspace_bytes;
  void (*launch)(const Chunk& chunk, const i64* numbers);
  i64 numbers[kNumbers];
};

struct Program {
  const Plan* example;  // does a whole call, at the size that was exported
  const Plan* chunks;   // for each pass over the rows, `sizes` of them from one row up; or none
  int passes, sizes;
  const Plan* finish;  // makes results of the finished totals, if there are such results
  i64 totals_bytes;    // of one copy

  size_t workspace_bytes(i64 m) const {
    i64 most = finish != nullptr ? finish->workspace_bytes : 0;
    const auto allow_for = [&](const Plan& plan) {
      if (plan.rows <= m && plan.workspace_bytes > most) most = plan.workspace_bytes;
    };
    allow_for(*example);
    for (int i = 0; i < passes * sizes; ++i) allow_for(chunks[i]);
    return size_t(2 * totals_bytes + most);
  }

  const Plan& largest_within(i64 rows, int pass) const {
    const Plan* plan = chunks + pass * sizes + (rows < sizes ? rows : sizes) - 1;
    while (plan->rows > rows) --plan;
    return *plan;
  }

  postlude_status run(Launcher launcher, i64 m, const Word* words, Word workspace) const {
    const Word totals[] = {workspace, workspace + Word(totals_bytes)};
    const auto launch = [&](const Plan& plan, i64 first_row, i64 copy) {
      plan.launch({launcher, words, m, first_row, totals[1 - copy], totals[copy], totals[0], totals[1] + totals_bytes},
                  plan.numbers);
    };
    if (m == example->rows) {
      launch(*example, 0, 0);
      return launcher.status;
    }
    i64 count = 0;
    for (i64 row = 0; row < m; row += largest_within(m - row, 0).rows) ++count;
    for (int pass = 0; pass < passes; ++pass) {
      for (i64 row = 0, left = count; left > 0 && launcher.status == POSTLUDE_OK;) {
        const Plan& plan = largest_within(m - row, pass);
        launch(plan, row, --left % 2);  // so that the last chunk writes the first copy
        row += plan.rows;
      }
    }
    if (finish != nullptr) launch(*finish, 0, 0);
    return launcher.status;
  }
};

}  // namespace
