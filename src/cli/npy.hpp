#pragma once

#include "cli/array.hpp"

namespace postlude::cli {

/// Reads the contents of a .npy file, and converts it to `dtype` if that is given. NumPy saves bfloat16 and e4m3 as
/// raw bytes, which need one. Throws an ArgumentError.
Array parse_npy(std::string_view bytes, std::optional<DType> dtype = std::nullopt);

/// The contents of a .npy file, for an array in C order. bfloat16 and fp8, which NumPy lacks, widen to float32.
std::string to_npy(const Array& array);

}  // namespace postlude::cli
