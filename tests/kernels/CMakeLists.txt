flashgrad_tests(kernels DEVICES)

# The emulator allocates exactly, to catch overruns, so the cache gets a run of its own. So does the oldest GPU.
function(flashgrad_emulated_variant name filter setting)
  add_test(NAME kernels-emulated-${name} COMMAND test-kernels --gtest_filter=${filter}:-*gpu_only*)
  set_tests_properties(kernels-emulated-${name} PROPERTIES
    LABELS emulated ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT};${setting}")
endfunction()
if(FLASHGRAD_EMULATOR)
  flashgrad_emulated_variant(cached *Memory*cuda*:*Captured*cuda* FLASHGRAD_EMULATED_CACHING=1)
  flashgrad_emulated_variant(turing *matmul*cuda*:*norm*cuda* FLASHGRAD_EMULATED_CARD=7.5)
endif()

if(FLASHGRAD_ONEDNN AND FLASHGRAD_ONEDNN_INCLUDE_DIR)
  flashgrad_program(foreign-onednn foreign_onednn/main.cpp)
  target_include_directories(foreign-onednn SYSTEM PRIVATE ${FLASHGRAD_ONEDNN_INCLUDE_DIR})
  set_target_properties(foreign-onednn PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(test-kernels foreign-onednn)
  add_test(NAME kernels-foreign-onednn COMMAND foreign-onednn)
  set_tests_properties(kernels-foreign-onednn PROPERTIES LABELS cpu)
endif()
