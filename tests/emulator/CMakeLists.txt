# flashgrad_emulated: the library again, with its CUDA back end compiled by the host compiler and run on fibers.
if(NOT FLASHGRAD_EMULATOR)
  return()
endif()

# Sanitizers cannot follow fibers, so only the alignment check is on, which a GPU needs and most CPUs do not.
set(kernel_flags -O1 -fno-strict-aliasing -fno-math-errno -fno-sanitize=all -fsanitize=alignment
  -fno-sanitize-recover=alignment)

add_library(flashgrad_emulated_platform INTERFACE)
target_include_directories(flashgrad_emulated_platform INTERFACE ${PROJECT_SOURCE_DIR}/kernels)
target_compile_definitions(flashgrad_emulated_platform INTERFACE
  FLASHGRAD_PTX_HEADER="../../tests/emulator/emulated_ptx.h")
target_link_libraries(flashgrad_emulated_platform INTERFACE flashgrad_flags fmt::fmt)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/kernels/cuda/driver/")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

flashgrad_layer(emulator *.cpp)
flashgrad_optimize(flashgrad_emulator 3)
target_link_libraries(flashgrad_emulator PRIVATE flashgrad_emulated_platform Boost::context ${CMAKE_DL_LIBS})
target_compile_options(flashgrad_emulator PRIVATE -fno-sanitize=all -fno-strict-aliasing -ffp-contract=fast)
if(FLASHGRAD_HAS_MARCH_native AND FLASHGRAD_CPU_ARCH STREQUAL native)
  target_compile_options(flashgrad_emulator PRIVATE -march=native)
endif()
if(FLASHGRAD_SANITIZE MATCHES undefined)
  target_compile_definitions(flashgrad_emulator PRIVATE FLASHGRAD_HAS_SANITIZER_RUNTIME)
endif()
list(JOIN kernel_flags " " joined_flags)
set_property(SOURCE compiler.cpp PROPERTY COMPILE_DEFINITIONS FLASHGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  FLASHGRAD_HOST_COMPILER="${CMAKE_CXX_COMPILER}" FLASHGRAD_KERNEL_FLAGS="${joined_flags}")

flashgrad_library(flashgrad_emulated flashgrad_emulator)
target_sources(flashgrad_emulated PRIVATE ${kernel_sources})
target_link_libraries(flashgrad_emulated PRIVATE flashgrad_emulated_platform)
target_compile_options(flashgrad_emulated PRIVATE ${kernel_flags} -fno-semantic-interposition -Wno-unknown-pragmas)
set_target_properties(flashgrad_emulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${FLASHGRAD_EMULATED_DIR})

file(GLOB self_tests CONFIGURE_DEPENDS self_test/*.cpp)
add_executable(test-emulator ${self_tests})
target_link_libraries(test-emulator PRIVATE flashgrad_emulated flashgrad_emulated_platform GTest::gtest_main)
target_compile_options(test-emulator PRIVATE ${kernel_flags} -O0)
set_target_properties(test-emulator PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME emulator COMMAND test-emulator)
set_tests_properties(emulator PROPERTIES LABELS emulated ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT}")

add_test(NAME emulator-faults-plantable COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/plant_faults.sh --check)
set_tests_properties(emulator-faults-plantable PROPERTIES LABELS emulated)
