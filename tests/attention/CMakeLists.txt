flashgrad_tests(attention DEVICES)
if(TARGET flashgrad_nvrtc)
  target_link_libraries(test-attention PRIVATE flashgrad_nvrtc fmt::fmt)
endif()

# Older cards choose other kernels, and smaller tiles for wide heads.
function(flashgrad_attention_on_card capability filter)
  add_test(NAME attention-emulated-${capability} COMMAND test-attention --gtest_filter=KernelChoice.*/cuda:${filter})
  set_tests_properties(attention-emulated-${capability} PROPERTIES LABELS emulated
    ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT};FLASHGRAD_EMULATED_CARD=${capability}")
endfunction()
if(FLASHGRAD_EMULATOR)
  flashgrad_attention_on_card(7.5 "*/cuda_simple_*_wide_*")
  flashgrad_attention_on_card(8.6 "*/cuda_tensor_core_wide_*")
endif()
