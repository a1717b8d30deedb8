#pragma once

// A call runs the first plan that holds at its `m`. A host header defines Launcher.

#include "export/native/kernel/arguments.hpp"

namespace {

struct Call {
  Launcher& launcher;
  const Argument* arguments;  // the call's tensors and numbers
  Argument workspace;
};

struct Plan {
  i64 fewest_rows, most_rows;
  bool (*holds)(i64 m);  // its other guards
  i64 (*workspace_bytes)(i64 m);
  void (*launch)(const Call& call, i64 m);
};

/// Enough for any smaller `m` too, as no plan's workspace shrinks with more rows.
template <int kCount>
size_t workspace_for(const Plan (&plans)[kCount], i64 m) {
  i64 most = 0;
  for (const Plan& plan : plans) {
    if (plan.fewest_rows <= m) most = larger(most, plan.workspace_bytes(smaller(m, plan.most_rows)));
  }
  return size_t(most);
}

template <int kCount>
postlude_status run_plan(const Plan (&plans)[kCount], const Call& call, i64 m) {
  for (const Plan& plan : plans) {
    if (m < plan.fewest_rows || m > plan.most_rows || !plan.holds(m)) continue;
    plan.launch(call, m);
    return call.launcher.status;
  }
  return POSTLUDE_BAD_SIZE;
}

}  // namespace
