# What has been released keeps working. These tests may gain cases, but those that they have never change.
if(NOT TARGET flashgrad-gpt)
  return()
endif()

flashgrad_tests(release)
target_link_libraries(test-release PRIVATE flashgrad_program_testing)
