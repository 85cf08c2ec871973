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

add_test(NAME traps COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER} -DINCLUDE=${FLASHGRAD_INCLUDE_DIR}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/traps.cmake)
set_tests_properties(parent traps PROPERTIES LABELS cpu)
set_tests_properties(parent PROPERTIES COST 1000)
