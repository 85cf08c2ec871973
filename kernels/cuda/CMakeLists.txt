file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${FLASHGRAD_NVRTC_SOURCES})

# nvcc spends most of a small file's time on the standard headers, once for each architecture. So each folder's kernels
# are compiled as one unit, and their private names must differ from file to file.
foreach(folder . attention elementwise hopper images recurrent)
  file(GLOB kernels CONFIGURE_DEPENDS ${folder}/*.cu)
  list(TRANSFORM kernels REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN kernels "" includes)
  string(REPLACE . general unit ${folder})
  file(CONFIGURE OUTPUT ${unit}.cu CONTENT "${includes}" @ONLY)
  list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${unit}.cu)
  # A newer CMake would join these units too in a unity build, where their private names would clash.
  set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/${unit}.cu PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endforeach()

# An unfused op must give the bits that it gives inside a generated kernel, where nothing is contracted to an FMA.
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/elementwise.cu PROPERTY COMPILE_OPTIONS --fmad=false)

# This level is for the launch code. nvcc optimises kernels fully whatever it is.
string(REPLACE -O3 -O1 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
flashgrad_layer(cuda ${sources})
set_target_properties(flashgrad_cuda PROPERTIES CUDA_ARCHITECTURES "${FLASHGRAD_CUDA_ARCHITECTURES}")
target_link_libraries(flashgrad_cuda PRIVATE flashgrad_nvrtc CUDA::cudart_static)

set_target_properties(flashgrad_cuda PROPERTIES CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
target_compile_options(flashgrad_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<CONFIG:RelWithDebInfo>>:-lineinfo>")

list(JOIN FLASHGRAD_CUDA_ARCHITECTURES "," architectures)
set_property(SOURCE driver/probe.cpp PROPERTY COMPILE_DEFINITIONS FLASHGRAD_CUDA_ARCHITECTURES="${architectures}")

# fmt 9 turns constexpr off for nvcc, and then does not compile as C++20.
target_compile_definitions(flashgrad_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>)
