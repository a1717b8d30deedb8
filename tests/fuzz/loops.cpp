#include "postlude/loops.hpp"

#include "fuzzer.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace postlude;
  allowing_refusal([&] { loops::statement({data, size}).str(); });
  return allowing_refusal([&] {
    const loops::Program program = loops::parse({data, size});
    loops::parse(program.str());
    loops::inject_copies(program).program.str();
  });
}
