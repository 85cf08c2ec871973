if(NOT TARGET flashgrad-gpt)
  return()
endif()

flashgrad_tests(gpt DEVICES)
target_link_libraries(test-gpt PRIVATE flashgrad_gpt)
add_dependencies(test-gpt flashgrad-gpt)
set_source_files_properties(program_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "FLASHGRAD_GPT_PROGRAM=\"$<TARGET_FILE:flashgrad-gpt>\";FLASHGRAD_WITH_MPI=$<TARGET_EXISTS:flashgrad_mpi>")
