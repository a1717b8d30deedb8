include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/postlude")

install(DIRECTORY include/postlude TYPE INCLUDE)
install(TARGETS postlude EXPORT postlude INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(POSTLUDE_COMMAND)
  install(TARGETS postlude_command EXPORT postlude)
endif()
install(EXPORT postlude NAMESPACE postlude:: FILE postlude-targets.cmake DESTINATION "${package_folder}")

# The interface only grows, so any later version serves.
write_basic_package_version_file(postlude-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/add_epilogue.cmake cmake/postlude-config.cmake "${PROJECT_BINARY_DIR}/postlude-config-version.cmake"
        DESTINATION "${package_folder}")
