#include "frontend/language/modules.hpp"

#include <array>
#include <limits>
#include <numbers>
#include <utility>

#include "ir/dtype.hpp"

namespace postlude::language {
namespace {

constexpr auto kModules =
    std::to_array<std::string_view>({"cupy", "cupyx.scipy.special", "math", "ml_dtypes", "numpy", "postlude",
                                     "postlude.ops", "scipy.special", "torch", "torch.nn.functional", "torch.special"});

constexpr auto kDecorators = std::to_array<std::string_view>(
    {"fuse", "jit", "postlude.fuse", "postlude.jit", "staticmethod", "torch.compile", "torch.jit.script"});

}  // namespace

bool is_known_module(std::string_view module) {
  // CUTLASS has moved its epilogue's functions between releases.
  const std::string_view package = module.substr(0, module.find('.'));
  return contains(kModules, module) || package == "cutlass" || package == "cutlass_cppgen";
}

bool differs_in(std::string_view module, std::string_view name) {
  if (module == "torch") return name == "max" || name == "min";
  if (module == "Tensor") return name == "max" || name == "min" || name == "where";
  if (module == "math") return name == "remainder";
  return (module == "numpy" || module == "cupy") &&
         (name == "var" || name == "split" || name == "sign" || name == "identity" || name == "pad");
}

std::optional<Datum> constant_named(std::string_view name) {
  using Row = std::pair<std::string_view, double>;
  using Limits = std::numeric_limits<double>;
  for (const auto& [known, number] : {Row{"pi", std::numbers::pi},
                                      {"e", std::numbers::e},
                                      {"inf", Limits::infinity()},
                                      {"nan", Limits::quiet_NaN()}}) {
    if (known == name) return number;
  }
  return ir::dtype_named(name);
}

bool is_harmless_decorator(std::string_view path) { return contains(kDecorators, path); }

}  // namespace postlude::language
