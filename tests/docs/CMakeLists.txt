# Builds and runs the C++ of every page that has the line "<!-- The tests build and run this page's C++. -->".

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page ${pages})
  file(STRINGS ${page} marker REGEX "^<!-- The tests build and run this page's C\\+\\+\\. -->$")
  if(NOT marker)
    continue()
  endif()
  get_filename_component(name ${page} NAME_WE)
  add_custom_command(OUTPUT ${name}.cpp DEPENDS ${page} extract.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DOUTPUT=${name}.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake)
  add_executable(doc-${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(doc-${name} PRIVATE flashgrad flashgrad_flags Eigen3::Eigen $<TARGET_NAME_IF_EXISTS:flashgrad_gpt>)
  # Pages name results that they never use, and state facts with assert.
  target_compile_options(doc-${name} PRIVATE -Wno-unused -UNDEBUG)
  set_target_properties(doc-${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  flashgrad_optimize(doc-${name} 0)
  add_test(NAME doc-${name} COMMAND doc-${name})
  set_tests_properties(doc-${name} PROPERTIES LABELS cpu)
endforeach()

add_test(NAME doc-references
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/references.cmake)
set_tests_properties(doc-references PROPERTIES LABELS cpu)
