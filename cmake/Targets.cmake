# How the project's targets are compiled and linked.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(FLASHGRAD_SANITIZE)
  add_compile_options(-fsanitize=${FLASHGRAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FLASHGRAD_SANITIZE})
endif()

# Options are structs with a default for every field, so leaving fields out is the intended use.
add_library(flashgrad_flags INTERFACE)
target_compile_options(flashgrad_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${FLASHGRAD_WERROR}>>:-Werror>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 raises these falsely, inside its own vector intrinsics and std::string.
  target_compile_options(flashgrad_flags INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wno-maybe-uninitialized;-Wno-restrict>")
  if(CMAKE_UNITY_BUILD)
    # Every source then looks like a header.
    target_compile_options(flashgrad_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>")
  endif()
endif()

# A parent project's flags reach our targets too. These come after them on the command line, as one group so that CMake
# drops none as a repeat. A target adds the liberties that it can afford in its property FLASHGRAD_MATH.
string(JOIN " " exact_math -fno-fast-math -fno-finite-math-only -fno-unsafe-math-optimizations -fno-associative-math
  -fno-reciprocal-math -fsigned-zeros -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  string(APPEND exact_math " -fno-single-precision-constant")
endif()
target_compile_options(flashgrad_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:SHELL:${exact_math} $<TARGET_PROPERTY:FLASHGRAD_MATH>>")

# The headers as an installation lays them out, so that <flashgrad/flashgrad.h> also works from the build tree.
set(FLASHGRAD_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${FLASHGRAD_INCLUDE_DIR}/flashgrad)
foreach(path flashgrad.h eigen.h gtest.h kernels tensor autograd ops nn examples/gpt)
  get_filename_component(name ${path} NAME)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${FLASHGRAD_INCLUDE_DIR}/flashgrad/${name} SYMBOLIC)
endforeach()

# Only kernels gain from -O3; elsewhere it just lengthens the build. A parent project that names no build type still
# gets a fast library.
function(flashgrad_optimize target level)
  set(optimized "$<AND:$<COMPILE_LANGUAGE:CXX>,$<OR:$<CONFIG:Release>,$<CONFIG:>>>")
  target_compile_options(${target} PRIVATE "$<${optimized}:-O${level}>")
  target_compile_definitions(${target} PRIVATE "$<$<CONFIG:>:NDEBUG>")
endfunction()

# For a target of many small files, which spend much of their time on the standard headers and on any that are named
# here. A unity build reads them once anyway.
function(flashgrad_precompile target)
  if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_UNITY_BUILD)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <filesystem> <functional> <map> <memory>
      <mutex> <optional> <span> <string> <vector> <fmt/format.h> ${ARGN})
  endif()
endfunction()

# One layer of the library: the object target flashgrad_<name>, from the sources that match the patterns.
function(flashgrad_layer name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(flashgrad_${name} OBJECT ${sources})
  target_link_libraries(flashgrad_${name} PRIVATE flashgrad_flags fmt::fmt)
  target_compile_options(flashgrad_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")
  flashgrad_optimize(flashgrad_${name} 2)
  # Unoptimised, the library would add more to the sanitizers' test runs than it saves in their builds.
  target_compile_options(flashgrad_${name} PRIVATE $<$<CONFIG:Sanitize>:-O1>)
endfunction()

# A library calls its own copy of each inline function, as the program's may have been compiled with other flags.
function(flashgrad_hide_dependencies library)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(${library} PRIVATE LINKER:-Bsymbolic-functions
      LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/hidden_symbols.map)
  endif()
endfunction()

# The shared library: every layer, with the given targets as its CUDA back end.
function(flashgrad_library name)
  add_library(${name} SHARED)
  foreach(part flashgrad_kernels flashgrad_cpu flashgrad_tensor flashgrad_autograd flashgrad_ops flashgrad_nn ${ARGN})
    target_link_libraries(${name} PRIVATE $<BUILD_INTERFACE:${part}>)
  endforeach()
  target_include_directories(${name} INTERFACE $<BUILD_INTERFACE:${FLASHGRAD_INCLUDE_DIR}> $<INSTALL_INTERFACE:include>)
  if(TARGET flashgrad_mpi)
    add_dependencies(${name} flashgrad_mpi)
  endif()
  flashgrad_hide_dependencies(${name})
  target_compile_features(${name} INTERFACE cxx_std_20)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME flashgrad VERSION ${PROJECT_VERSION} SOVERSION 0)
endfunction()

# A program on the public API.
function(flashgrad_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE flashgrad flashgrad_flags)
  flashgrad_optimize(${name} 1)
endfunction()
