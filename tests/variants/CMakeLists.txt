flashgrad_tests(variants DEVICES)
if(TARGET flashgrad_nvrtc)
  target_link_libraries(test-variants PRIVATE flashgrad_nvrtc)
endif()
