include(CMakeFindDependencyMacro)
find_dependency(Threads)

include("${CMAKE_CURRENT_LIST_DIR}/postlude-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/add_epilogue.cmake")
