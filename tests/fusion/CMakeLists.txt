flashgrad_tests(fusion DEVICES)
if(TARGET flashgrad_nvrtc AND TARGET flashgrad-bench)
  target_link_libraries(test-fusion PRIVATE flashgrad_nvrtc)
  target_compile_definitions(test-fusion PRIVATE FLASHGRAD_BENCH="$<TARGET_FILE:flashgrad-bench>")
  add_dependencies(test-fusion flashgrad-bench)
endif()

if(FLASHGRAD_EMULATOR)
  add_test(NAME fusion-emulated-without-compiler COMMAND test-fusion --gtest_filter=RandomPrograms.*cuda*)
  set_tests_properties(fusion-emulated-without-compiler PROPERTIES LABELS emulated
    ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT};FLASHGRAD_EMULATED_COMPILER=0")
endif()
