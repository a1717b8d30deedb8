#include "cli/npy.hpp"

#include "fuzzer.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace postlude;
  for (const std::optional<DType> dtype :
       {std::optional<DType>(), {DType::BFloat16}, {DType::Float8E4M3}, {DType::Int16}}) {
    allowing_refusal([&] {
      const cli::Array array = cli::parse_npy({data, size}, dtype);
      expect(cli::parse_npy(cli::to_npy(array)).shape == array.shape, "what is saved reads back");
    });
  }
  return 0;
}
