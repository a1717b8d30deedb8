#pragma once

#include "export/row_range.hpp"
#include "runtime/exportable.hpp"

namespace postlude::exporting {

/// Thrown, and caught, within exporting: the function holds only at the M that it was traced for.
struct FixedRows {
  std::string reason;
};

/// A trace in which M is a symbol, unless it is for one row or none.
struct RowTrace {
  runtime::Request request;
  RowRange range;

  /// With `m` as the symbol's example.
  runtime::Request at(int64_t m) const;
};

/// A function at every M that its export takes.
struct RowTraces {
  std::vector<RowTrace> traces;  // the example's comes first, and gives the export its shapes
  RowRange range;
  std::string limit;  // what keeps the function itself from taking every M, if anything does

  const RowTrace& holding_at(int64_t m) const;
};

/// The example's M: the rows of its first input, or 1 if that is no matrix.
int64_t rows_of(const ir::Signature& signature);

/// Traces the function with a symbol for M. A branch of its own limits the range. Where only a guard of the compiler's
/// fails, and at one row and none, it is traced again. Throws FixedRows.
RowTraces trace_for_any_rows(const detail::Exportable& exportable);

/// The example alone.
RowTraces only_the_example(const detail::Exportable& exportable, const FixedRows& why);

}  // namespace postlude::exporting
