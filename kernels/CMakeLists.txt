flashgrad_layer(kernels *.cpp expr/*.cpp)

flashgrad_layer(cpu cpu/*.cpp cpu/attention/*.cpp)
flashgrad_optimize(flashgrad_cpu 3)
target_link_libraries(flashgrad_cpu PRIVATE Eigen3::Eigen Threads::Threads)
# Kernels share out the work themselves, so Eigen must not start threads of its own.
target_compile_definitions(flashgrad_cpu PRIVATE EIGEN_DONT_PARALLELIZE)
target_compile_options(flashgrad_cpu PRIVATE
  -fno-math-errno -fno-trapping-math -ffp-contract=fast -fwrapv -fopenmp-simd)
# Otherwise an edit anywhere can move a short loop across a cache line, which changes `fuse`'s speed by a tenth.
target_compile_options(flashgrad_cpu PRIVATE -falign-loops=64)
# GCC 12 takes the "undefined" vectors in its own AVX-512 header for faults.
target_compile_options(flashgrad_cpu PRIVATE -Wno-psabi -Wno-ignored-attributes -Wno-uninitialized)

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
  target_link_libraries(flashgrad_cpu PRIVATE ${FLASHGRAD_OPENBLAS})
  set_source_files_properties(cpu/matmul.cpp PROPERTIES COMPILE_DEFINITIONS EIGEN_USE_BLAS)
endif()

add_subdirectory(mpi)

if(FLASHGRAD_HAS_CUDA)
  add_subdirectory(cuda)
else()
  flashgrad_layer(cuda no_cuda/*.cpp)
endif()

# Unoptimised vector code would make the sanitizers' test runs far longer than their builds.
target_compile_options(flashgrad_cpu PRIVATE $<$<CONFIG:Sanitize>:-O1>)
