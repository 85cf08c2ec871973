# `cmake --install`, the package that find_package reads, and the CPack archive.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(libraries flashgrad)
set(entry_headers flashgrad.h eigen.h gtest.h)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
if(FLASHGRAD_PROGRAMS)
  list(APPEND libraries flashgrad_gpt)
  list(APPEND entry_headers gpt/command_line.h gpt/evaluation.h gpt/run.h gpt/sampler.h gpt/trainer.h)
  set_property(TARGET flashgrad-gpt APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS flashgrad-gpt)
endif()

# Paths are relative to each file, so an installation may be moved. Libraries that were linked from unusual folders
# are looked for there again.
set_property(TARGET ${libraries} APPEND PROPERTY INSTALL_RPATH $ORIGIN)
set_property(TARGET ${libraries} PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${libraries} EXPORT flashgrad)
if(TARGET flashgrad_mpi)
  install(TARGETS flashgrad_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(TARGET flashgrad_fetched_csv)
  install(TARGETS flashgrad_fetched_csv LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} NAMELINK_SKIP)
  file(GLOB licence ${flashgrad_csv_SOURCE_DIR}/COPYING*)
  install(FILES ${licence} DESTINATION share/doc/flashgrad/libcsv)
endif()
install(FILES LICENSE DESTINATION share/doc/flashgrad)

configure_file(cmake/InstallHeaders.cmake.in InstallHeaders.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallHeaders.cmake)

# Every dependency is private to a shared library, so the exported targets are all that a consumer needs.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/flashgrad)
install(EXPORT flashgrad FILE flashgradConfig.cmake NAMESPACE flashgrad:: DESTINATION ${package_dir})
write_basic_package_version_file(flashgradConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/flashgradConfigVersion.cmake DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  # The name says which CPUs can run the archive.
  set(processor ${FLASHGRAD_CPU_ARCH})
  if(NOT processor)
    set(processor ${CMAKE_SYSTEM_PROCESSOR})
  endif()
  string(TOLOWER flashgrad-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${processor} CPACK_PACKAGE_FILE_NAME)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
