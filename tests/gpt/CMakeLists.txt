if(NOT TARGET flashgrad-gpt)
  return()
endif()

flashgrad_tests(gpt DEVICES)
target_link_libraries(test-gpt PRIVATE flashgrad_gpt)
add_dependencies(test-gpt flashgrad-gpt)

set(mpirun "")
if(TARGET flashgrad_mpi AND MPIEXEC_EXECUTABLE)
  string(JOIN " " mpirun env ${FLASHGRAD_MPI_ENVIRONMENT} ${MPIEXEC_EXECUTABLE})
endif()
set_property(SOURCE program_test.cpp PROPERTY COMPILE_DEFINITIONS
  FLASHGRAD_GPT_PROGRAM="$<TARGET_FILE:flashgrad-gpt>" FLASHGRAD_MPIRUN="${mpirun}")
