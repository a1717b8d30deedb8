#pragma once

#include "runtime/exportable.hpp"

namespace postlude::exporting {

struct Exported {
  std::string source_path;
  std::string warning;  // why the export takes only some values of M; or else empty
};

/// What `Report::export_to` does, for a front end that shows warnings in its own way. Most callers want that:
///
///     fused.explain(a, b, arguments).export_to("out/bias_gelu", ExportFormat::Native);
///
/// Views may be null, and need no GPU. That writes out/bias_gelu.h, and out/bias_gelu.cu for the targets sm80 and sm90
/// (build with nvcc, -arch=sm_80 or sm_90a) or out/bias_gelu.cpp for the CPU (-O2 -march=native -fopenmp), in C++17.
/// `ExportFormat::Cutlass` takes an architecture as well, as 100 is no target. A file's first line has its command.
Exported export_call(detail::Exportable exportable, const std::string& path, ExportFormat format, int architecture);

}  // namespace postlude::exporting
