# Finds the CUDA toolkit, and sets FLASHGRAD_HAS_CUDA and FLASHGRAD_CUDA_ARCHITECTURES. With a toolkit it also defines
# flashgrad_nvrtc, through which tests compile kernels even in a build without the CUDA back end.

set(FLASHGRAD_HAS_CUDA OFF)
if(NOT FLASHGRAD_CUDA AND (NOT FLASHGRAD_TESTS OR FLASHGRAD_SANITIZE))
  return()
endif()

if(CMAKE_CUDA_COMPILER AND NOT CUDAToolkit_ROOT)
  get_filename_component(CUDAToolkit_ROOT ${CMAKE_CUDA_COMPILER}/../.. ABSOLUTE)
endif()
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND)
  message(STATUS "flashgrad: no CUDA toolkit of version 12 or later was found, so this build runs on the CPU only")
  return()
endif()

# Some packages of the toolkit bring nvcc alone.
foreach(header cublasLt.h nvrtc.h nvtx3/nvToolsExt.h)
  unset(place)
  find_file(place ${header} PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT place)
    message(STATUS "flashgrad: the CUDA toolkit lacks ${header}, so this build runs on the CPU only")
    return()
  endif()
endforeach()

# ---- The run-time compiler, with the kernel headers inside it ----

set(kernels ${PROJECT_SOURCE_DIR}/kernels)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${kernels} ${kernels}/portable/*.h ${kernels}/cuda/*.h)
list(FILTER headers EXCLUDE REGEX "^cuda/driver/")
list(APPEND headers dtype.h)
list(JOIN headers "," header_list)
list(TRANSFORM headers PREPEND ${kernels}/)
set(embedded ${PROJECT_BINARY_DIR}/generated/kernel_headers.inc)
add_custom_command(OUTPUT ${embedded} DEPENDS ${headers} ${CMAKE_CURRENT_LIST_DIR}/EmbedHeaders.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -DROOT=${kernels} -DHEADERS=${header_list} -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_LIST_DIR}/EmbedHeaders.cmake)

set(FLASHGRAD_NVRTC_SOURCES ${kernels}/cuda/driver/nvrtc.cpp ${kernels}/cuda/driver/library.cpp)
add_library(flashgrad_nvrtc STATIC EXCLUDE_FROM_ALL ${FLASHGRAD_NVRTC_SOURCES} ${embedded})
target_include_directories(flashgrad_nvrtc PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_include_directories(flashgrad_nvrtc SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(flashgrad_nvrtc
  PRIVATE FLASHGRAD_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}" INTERFACE FLASHGRAD_HAS_NVRTC)
target_link_libraries(flashgrad_nvrtc PRIVATE flashgrad_flags fmt::fmt ${CMAKE_DL_LIBS})
set_target_properties(flashgrad_nvrtc PROPERTIES CXX_VISIBILITY_PRESET hidden)
flashgrad_optimize(flashgrad_nvrtc 1)

if(NOT FLASHGRAD_CUDA)
  return()
endif()

# ---- The GPUs to compile for ----

# The GPUs in this machine; or, where there are none, code that serves every GPU from 7.5 on. Newer GPUs than 9.0
# compile the PTX for 8.0 when they first load it.
function(flashgrad_default_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE gpus RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 20)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" gpus "${gpus}")
  string(REPLACE "." "" gpus "${gpus}")
  foreach(gpu ${gpus})
    if(gpu LESS 75 OR NOT known MATCHES "sm_${gpu}\n")
      set(failed ON)
    endif()
  endforeach()
  if(failed OR NOT gpus)
    set(gpus 75-real 80 90-real)
  endif()
  set(${result} ${gpus} PARENT_SCOPE)
endfunction()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures")
endif()
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures MATCHES "^all")
  set(architectures 75 80 90)
elseif(NOT architectures OR architectures STREQUAL native)
  flashgrad_default_architectures(architectures)
endif()
# The toolkit's own default, which a parent project may have left here, is older than the kernels allow.
list(TRANSFORM architectures REPLACE "^([56][0-9]|7[0-2])(-.*)?$" "75")
# Hopper's instructions exist only in 90a, which no other GPU can run, so later GPUs get the PTX for 8.0.
list(TRANSFORM architectures REPLACE "^90(-virtual)?$" "80-virtual;90a-real")
list(TRANSFORM architectures REPLACE "^90-real$" "90a-real")
list(REMOVE_DUPLICATES architectures)
set(FLASHGRAD_CUDA_ARCHITECTURES ${architectures})
# CMake 3.22 appends to a variable of this name while it tests the compiler.
unset(architectures)

# ---- The compiler ----

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  # The check looks only on the PATH, which a toolkit in /usr/local/cuda need not be on.
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  check_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(WARNING "flashgrad: ${CUDAToolkit_NVCC_EXECUTABLE} does not work with this machine's host compiler, so this "
    "build runs on the CPU only. Name another one in the environment variable CUDAHOSTCXX.")
  return()
endif()

# Only for CMake's own test of the compiler. Left undefined, it would be cached as if the user had chosen it.
set(CMAKE_CUDA_ARCHITECTURES 75)
enable_language(CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
# CMake before 3.25.2 does not know that nvcc has C++20. Makefiles need this also where the objects are linked.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)

# nvcc has no flag that takes back a parent project's fast math.
set(inexact "--?(use_fast_math|ftz[= ]true|prec-(div|sqrt)[= ]false|fmad[= ]false)")
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
foreach(flags CMAKE_CUDA_FLAGS CMAKE_CUDA_FLAGS_${build_type})
  string(REGEX REPLACE ${inexact} "" ${flags} "${${flags}}")
endforeach()
get_directory_property(options COMPILE_OPTIONS)
string(REGEX REPLACE ${inexact} "" options "${options}")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")

set(FLASHGRAD_HAS_CUDA ON)
message(STATUS "flashgrad: CUDA ${CUDAToolkit_VERSION}, for ${FLASHGRAD_CUDA_ARCHITECTURES}")
