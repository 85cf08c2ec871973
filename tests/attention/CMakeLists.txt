flashgrad_tests(attention DEVICES)
if(TARGET flashgrad_nvrtc)
  target_link_libraries(test-attention PRIVATE flashgrad_nvrtc fmt::fmt)
endif()

# Older GPUs choose other kernels, and smaller tiles for wide heads.
flashgrad_test_on_gpu(attention 7.5
  "KernelChoice.*/cuda:*/cuda_simple_*_wide_*:*.MatchComposedAttention/cuda_turing_*:Linear.ServesEach*/cuda")
flashgrad_test_on_gpu(attention 8.6 "KernelChoice.*/cuda:*/cuda_tensor_core_*wide_*:Linear.*EachShape/cuda")
