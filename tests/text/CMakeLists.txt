if(TARGET flashgrad_gpt)
  flashgrad_tests(text DEVICES)
  target_link_libraries(test-text PRIVATE flashgrad_gpt Threads::Threads)
endif()
