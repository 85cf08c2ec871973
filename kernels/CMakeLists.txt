flashgrad_layer(kernels *.cpp backend/*.cpp distributed/collectives.cpp expr/*.cpp fusion/*.cpp runtime/*.cpp)

flashgrad_layer(cpu cpu/*.cpp cpu/attention/*.cpp)
flashgrad_optimize(flashgrad_cpu 3)
target_link_libraries(flashgrad_cpu PRIVATE Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})
# Kernels divide the work themselves, so Eigen must not start threads of its own.
target_compile_definitions(flashgrad_cpu PRIVATE EIGEN_DONT_PARALLELIZE)
target_compile_options(flashgrad_cpu PRIVATE -fwrapv -fopenmp-simd)
set_target_properties(flashgrad_cpu PROPERTIES FLASHGRAD_MATH "-fno-math-errno -fno-trapping-math -ffp-contract=fast")
# Otherwise an edit anywhere can move a short loop across a cache line, which changes `fuse`'s speed by a tenth.
target_compile_options(flashgrad_cpu PRIVATE -falign-loops=64)
# GCC 12 takes the "undefined" vectors in its own AVX-512 header for faults.
target_compile_options(flashgrad_cpu PRIVATE -Wno-psabi -Wno-ignored-attributes -Wno-uninitialized)
# Clang warns of each `omp simd` loop that it leaves scalar.
target_compile_options(flashgrad_cpu PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

include(CheckCXXCompilerFlag)
if(FLASHGRAD_CPU_ARCH)
  string(MAKE_C_IDENTIFIER FLASHGRAD_HAS_MARCH_${FLASHGRAD_CPU_ARCH} has_march)
  check_cxx_compiler_flag(-march=${FLASHGRAD_CPU_ARCH} ${has_march})
  if(${has_march})
    target_compile_options(flashgrad_cpu PRIVATE -march=${FLASHGRAD_CPU_ARCH})
  elseif(NOT FLASHGRAD_CPU_ARCH STREQUAL native)
    message(FATAL_ERROR "FLASHGRAD_CPU_ARCH: the compiler does not know -march=${FLASHGRAD_CPU_ARCH}")
  endif()
endif()
if(FLASHGRAD_OPENMP AND OpenMP_CXX_FOUND)
  target_link_libraries(flashgrad_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
if(FLASHGRAD_BLAS AND FLASHGRAD_OPENBLAS)
  cmake_path(GET FLASHGRAD_OPENBLAS PARENT_PATH folder)
  set_source_files_properties(cpu/gemm.cpp PROPERTIES COMPILE_DEFINITIONS FLASHGRAD_OPENBLAS_DIR="${folder}")
endif()
# It must share OpenMP's threads with our kernels.
if(FLASHGRAD_ONEDNN AND FLASHGRAD_ONEDNN_LIBRARY AND FLASHGRAD_ONEDNN_INCLUDE_DIR AND FLASHGRAD_OPENMP AND OpenMP_CXX_FOUND)
  target_sources(flashgrad_cpu PRIVATE cpu/onednn/matmul.cpp cpu/onednn/convolution.cpp)
  target_include_directories(flashgrad_cpu SYSTEM PRIVATE ${FLASHGRAD_ONEDNN_INCLUDE_DIR})
  target_link_libraries(flashgrad_cpu PRIVATE ${FLASHGRAD_ONEDNN_LIBRARY})
else()
  message(STATUS "flashgrad: without oneDNN, convolutions and bfloat16 matmuls on the CPU are slower")
  target_sources(flashgrad_cpu PRIVATE cpu/onednn/absent.cpp)
endif()

add_subdirectory(distributed)

if(FLASHGRAD_HAS_CUDA)
  add_subdirectory(cuda)
else()
  flashgrad_layer(cuda no_cuda/*.cpp)
endif()

# Unoptimised vector code would make the sanitizers' test runs far longer than their builds.
target_compile_options(flashgrad_cpu PRIVATE $<$<CONFIG:Sanitize>:-O1>)
