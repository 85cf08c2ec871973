cmake_minimum_required(VERSION 3.22)
project(flashgrad VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "A small deep-learning framework with open, fused attention")

option(FLASHGRAD_CUDA "Build the CUDA back end if a toolkit is found" ON)
option(FLASHGRAD_BLAS "Multiply with OpenBLAS if it is found" ON)
option(FLASHGRAD_ONEDNN "Convolve, and multiply in bfloat16, with oneDNN if it is found" ON)
option(FLASHGRAD_OPENMP "Use threads if OpenMP is found" ON)
option(FLASHGRAD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FLASHGRAD_EMULATOR "Build the tests' CUDA emulator" ${FLASHGRAD_TESTS})
option(FLASHGRAD_PROGRAMS "Build the trainer, the examples and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FLASHGRAD_WERROR "Treat warnings as errors" OFF)
set(FLASHGRAD_SANITIZE "" CACHE STRING "Sanitizers to build with, as in address,undefined")
set(FLASHGRAD_CPU_ARCH native CACHE STRING "The -march of the CPU kernels; empty for the compiler's default")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

enable_testing()
# Ninja compiles in this order. The trainer takes long, so it must not be left to the end, with the other cores idle.
add_subdirectory(examples)

foreach(layer kernels tensor autograd ops nn)
  add_subdirectory(${layer})
endforeach()

flashgrad_library(flashgrad flashgrad_cuda)
add_library(flashgrad::flashgrad ALIAS flashgrad)

# No test runs the benchmarks under a sanitizer.
if(FLASHGRAD_PROGRAMS AND NOT FLASHGRAD_SANITIZE)
  add_subdirectory(bench)
endif()
if(FLASHGRAD_TESTS)
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
