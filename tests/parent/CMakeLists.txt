# flashgrad inside other people's builds.
if(FLASHGRAD_SANITIZE)
  return()
endif()

add_test(NAME parent COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/fast_math ${CMAKE_CURRENT_BINARY_DIR}/fast_math
  --build-generator ${CMAKE_GENERATOR} --build-noclean
  --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}
                  -DCMAKE_CXX_FLAGS=-ffast-math -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
  --test-command app)

# Each line of traps.cpp must draw a warning that says what to write.
add_test(NAME warnings COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${FLASHGRAD_INCLUDE_DIR}
  ${CMAKE_CURRENT_SOURCE_DIR}/traps.cpp)
set_tests_properties(warnings PROPERTIES FAIL_REGULAR_EXPRESSION "error:" PASS_REGULAR_EXPRESSION
  "give it a name.*give it a name.*copy_\\(view.*set_grad.*test its result")
set_tests_properties(parent warnings PROPERTIES LABELS cpu)
set_tests_properties(parent PROPERTIES COST 1000)
