# Builds and runs the C++ of every page that has any. A file of the page's name in checks/ goes on where the page ends,
# with what would only distract its reader.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page ${pages})
  file(STRINGS ${page} fences REGEX "^ *```cpp")
  if(NOT fences)
    continue()
  endif()
  get_filename_component(name ${page} NAME_WE)
  file(GLOB checks CONFIGURE_DEPENDS checks/${name}.md)
  add_custom_command(OUTPUT ${name}.cpp DEPENDS ${page} ${checks} extract.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} "-DPAGES=${page};${checks}" -DOUTPUT=${name}.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake)
  add_executable(doc-${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(doc-${name} PRIVATE flashgrad flashgrad_flags Eigen3::Eigen $<TARGET_NAME_IF_EXISTS:flashgrad_gpt>)
  target_include_directories(doc-${name} PRIVATE .)
  target_link_options(doc-${name} PRIVATE LINKER:--enable-new-dtags)
  # Pages name results that they never use, and state facts with assert.
  target_compile_options(doc-${name} PRIVATE -Wno-unused -UNDEBUG)
  set_target_properties(doc-${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  flashgrad_optimize(doc-${name} 0)
  add_test(NAME doc-${name} COMMAND doc-${name})
  set_tests_properties(doc-${name} PROPERTIES LABELS cpu)
endforeach()

# These pages do more where there is a GPU.
if(FLASHGRAD_EMULATOR)
  foreach(name custom-ops gpus)
    add_test(NAME doc-${name}-emulated COMMAND doc-${name})
    set_tests_properties(doc-${name}-emulated PROPERTIES LABELS emulated ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT}")
  endforeach()
endif()

add_test(NAME doc-references
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/references.cmake)
set_tests_properties(doc-references PROPERTIES LABELS cpu)
