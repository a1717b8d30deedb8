#pragma once

#include "export/cutlass/places.hpp"

namespace postlude::exporting::cutlass {

struct Settings {
  int architecture;  // 80, 90 or 100
  bool precise;
  bool tf32;
};

std::string build_command(int architecture);

/// The most rows and batches that a kernel can have.
constexpr int64_t kMostRows = (int64_t{1} << 31) - (1 << 16);
constexpr int64_t kMostBatches = 65535;

/// The whole source.
std::string emit_source(const lowering::Lowering& lowering, const native::Interface& interface,
                        const Settings& settings);

}  // namespace postlude::exporting::cutlass
