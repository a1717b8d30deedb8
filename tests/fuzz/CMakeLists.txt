# The parsers under libFuzzer and the sanitizers. It needs clang, and `make fuzz` runs it.
cmake_minimum_required(VERSION 3.22)
project(postlude_fuzzers LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(CMAKE_CXX_STANDARD 20)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -gline-tables-only)
add_link_options(-fsanitize=fuzzer,address,undefined)

set(parts support/* sizes/* ir/* frontend/* frontend/language/* transforms/* loops/* cli/array cli/npy)
list(TRANSFORM parts REPLACE ".+" "${root}src/\\0.cpp")
file(GLOB sources CONFIGURE_DEPENDS ${parts})
add_library(parsers STATIC ${sources})
target_include_directories(parsers PUBLIC "${root}include" "${root}src")
target_precompile_headers(parsers PRIVATE <algorithm> <functional> <map> <memory> <optional> <set> <span> <sstream> <vector>)

foreach(parser epilogue loops npy)
  add_executable(fuzz_${parser} ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE parsers)
endforeach()
target_sources(fuzz_epilogue PRIVATE mutate_words.cpp)
target_sources(fuzz_loops PRIVATE mutate_words.cpp)
