# A program that links a sanitized library needs the same flags, which a consumer would not have.
if(FLASHGRAD_PROGRAMS AND NOT FLASHGRAD_SANITIZE)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/scratch
    -DCOMPILER=${CMAKE_CXX_COMPILER} -DGENERATOR=${CMAKE_GENERATOR}
    -DEIGEN_HEADERS=$<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES> -DCLI_TESTS=$<TARGET_FILE:test-gpt-cli>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  set_tests_properties(install PROPERTIES LABELS cpu)
endif()
