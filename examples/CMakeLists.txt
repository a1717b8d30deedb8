# A project that uses an installed Postlude: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.22)
project(postlude_examples LANGUAGES C CXX)

find_package(postlude 0.1 REQUIRED)

# Compiles its epilogue when it runs.
add_executable(bias_gelu bias_gelu.cpp)
target_link_libraries(bias_gelu PRIVATE postlude::postlude)

# Has its epilogue compiled into it, and so needs neither Postlude nor a compiler to run.
add_executable(ahead_of_time ahead_of_time.c)
postlude_add_epilogue(ahead_of_time scaled_relu.epilogue SHAPE 64x3x2 ARGUMENTS alpha=1.0 bias=N)
