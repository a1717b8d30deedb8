cmake_minimum_required(VERSION 3.22)
project(postlude VERSION 0.1.0 LANGUAGES CXX)

option(POSTLUDE_PYTHON "Build the Python extension" OFF)
option(POSTLUDE_TESTS "Build the C++ tests and examples" OFF)
option(POSTLUDE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Kernel headers are compiled at run time, from copies of their text inside the library.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/backends/*/kernel/*)
list(TRANSFORM kernel_headers PREPEND "${PROJECT_SOURCE_DIR}/src/" OUTPUT_VARIABLE kernel_header_paths)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/src" "-DFILES=${kernel_headers}" -DOUTPUT=embedded.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${kernel_header_paths} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(postlude STATIC ${sources} embedded.cpp)
add_library(postlude::postlude ALIAS postlude)
target_compile_features(postlude PUBLIC cxx_std_20)
target_include_directories(postlude PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_compile_options(postlude PRIVATE -Wall -Wextra $<$<BOOL:${POSTLUDE_WERROR}>:-Werror>)
# Run time goes to the generated kernels, so the compiler itself is built for a short build.
target_compile_options(postlude PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(src/reference/interpreter.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>
                                                                     SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(postlude PRIVATE <algorithm> <functional> <map> <memory> <optional> <set> <span> <sstream> <vector>)
set_target_properties(postlude PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
target_link_libraries(postlude PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(POSTLUDE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
  target_include_directories(_core PRIVATE src)
  target_link_libraries(_core PRIVATE postlude)
  install(TARGETS _core LIBRARY DESTINATION postlude)
endif()

if(POSTLUDE_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(postlude_tests ${test_sources})
  target_include_directories(postlude_tests PRIVATE src)
  target_compile_options(postlude_tests PRIVATE -O0)
  target_link_libraries(postlude_tests PRIVATE postlude GTest::gtest_main)
  add_executable(bias_gelu examples/bias_gelu.cpp)
  target_link_libraries(bias_gelu PRIVATE postlude::postlude)
endif()
