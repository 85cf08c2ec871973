# What users stored with any release opens whole, and the flags that its docs show keep working. The stored files are
# never edited.
if(NOT TARGET flashgrad-gpt)
  return()
endif()

flashgrad_tests(release)
target_link_libraries(test-release PRIVATE flashgrad_program_testing)
