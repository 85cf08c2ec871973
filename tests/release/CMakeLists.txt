# What users stored with any release opens whole, and the flags that its docs show keep working. The stored files are
# never edited.
if(NOT TARGET flashgrad-gpt)
  return()
endif()

flashgrad_tests(release)
target_link_libraries(test-release PRIVATE flashgrad_program_testing)
target_compile_definitions(test-release PRIVATE FLASHGRAD_OWN_GPT="$<TARGET_FILE:own-gpt>")
add_dependencies(test-release own-gpt)
