cmake_minimum_required(VERSION 3.22)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(postlude VERSION ${version} LANGUAGES CXX)

option(POSTLUDE_PYTHON "Build the Python extension" OFF)
find_package(CLI11 2.1 CONFIG QUIET)
option(POSTLUDE_COMMAND "Build the postlude command, which needs CLI11" ${CLI11_FOUND})
option(POSTLUDE_INSTALL "Add rules that install the library and the command" ${PROJECT_IS_TOP_LEVEL})
option(POSTLUDE_TESTS "Build the C++ tests and examples" OFF)
option(POSTLUDE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Kernel headers are compiled at run time, from copies of their text inside the library.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/*pp src/*.cuh src/*.h)
list(FILTER kernel_headers INCLUDE REGEX /kernel/)
list(TRANSFORM kernel_headers PREPEND "${PROJECT_SOURCE_DIR}/src/" OUTPUT_VARIABLE kernel_header_paths)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/src" "-DFILES=${kernel_headers}" -DOUTPUT=embedded.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${kernel_header_paths} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cli/[^/]*$")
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

# All of the command but its reading of flags, which the executable and the Python package each do in their own way.
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(postlude_cli STATIC EXCLUDE_FROM_ALL ${cli_sources})
target_include_directories(postlude_cli PUBLIC src)
target_link_libraries(postlude_cli PUBLIC postlude)
target_compile_options(postlude_cli PRIVATE "$<TARGET_PROPERTY:postlude,COMPILE_OPTIONS>")
target_precompile_headers(postlude_cli REUSE_FROM postlude)
set_target_properties(postlude_cli PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
set_source_files_properties(src/cli/usage.cpp PROPERTIES COMPILE_DEFINITIONS POSTLUDE_VERSION="${PROJECT_VERSION}")

if(POSTLUDE_COMMAND)
  find_package(CLI11 2.1 CONFIG REQUIRED)
  add_executable(postlude_command src/cli/main.cpp)
  add_executable(postlude::command ALIAS postlude_command)
  target_compile_options(postlude_command PRIVATE -O0)
  target_link_libraries(postlude_command PRIVATE postlude_cli CLI11::CLI11)
  set_target_properties(postlude_command PROPERTIES OUTPUT_NAME postlude EXPORT_NAME command)
elseif(NOT POSTLUDE_PYTHON)
  message(STATUS "The postlude command will not be built: that takes CLI11 and -DPOSTLUDE_COMMAND=ON")
endif()

include(cmake/add_epilogue.cmake)
if(POSTLUDE_INSTALL)
  include(cmake/install.cmake)
endif()

if(POSTLUDE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE postlude_cli)
  install(TARGETS _core LIBRARY DESTINATION postlude COMPONENT python EXCLUDE_FROM_ALL)
  # The module has nanobind and its hash map linked in, and their licences ask that their notices go with it.
  file(GLOB nanobind_notice "${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE")
  file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" header)
  string(REGEX REPLACE "\\*/.*" "*/\n" notice "${header}")
  file(WRITE "${PROJECT_BINARY_DIR}/robin_map.txt" "${notice}")
  install(FILES "${PROJECT_BINARY_DIR}/robin_map.txt" DESTINATION postlude/notices COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES ${nanobind_notice} RENAME nanobind.txt DESTINATION postlude/notices COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(POSTLUDE_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(postlude_tests ${test_sources})
  target_include_directories(postlude_tests PRIVATE src)
  target_compile_options(postlude_tests PRIVATE -O0)
  target_link_libraries(postlude_tests PRIVATE postlude GTest::gtest_main)
  add_executable(bias_gelu examples/bias_gelu.cpp)
  target_link_libraries(bias_gelu PRIVATE postlude::postlude)
  add_executable(calibrate EXCLUDE_FROM_ALL benchmarks/calibrate.cpp)
  target_include_directories(calibrate PRIVATE src)
  target_link_libraries(calibrate PRIVATE postlude)
endif()
