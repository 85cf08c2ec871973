add_library(flashgrad_testing STATIC support/testing.cpp support/target.cpp support/main.cpp)
target_include_directories(flashgrad_testing PUBLIC support)
target_link_libraries(flashgrad_testing PUBLIC flashgrad flashgrad_flags GTest::gtest)
set_source_files_properties(support/testing.cpp PROPERTIES
  COMPILE_DEFINITIONS FLASHGRAD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
flashgrad_optimize(flashgrad_testing 1)

# Most of a test's compile time goes into these headers, so they are compiled once. A unity build reads them few times.
if(NOT CMAKE_UNITY_BUILD)
  file(CONFIGURE OUTPUT test_headers.cpp CONTENT "int main() {}\n")
  add_executable(test-headers ${CMAKE_CURRENT_BINARY_DIR}/test_headers.cpp)
  target_link_libraries(test-headers PRIVATE flashgrad_testing)
  target_precompile_headers(test-headers PRIVATE support/testing.h <random>)
  set_target_properties(test-headers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  flashgrad_optimize(test-headers 0)
endif()

# The emulated library has the real one's name, so the same programs load it when it comes first on the search path.
set(FLASHGRAD_EMULATED_DIR ${PROJECT_BINARY_DIR}/emulated)
set(FLASHGRAD_EMULATED_ENVIRONMENT FLASHGRAD_EMULATED=1 LD_LIBRARY_PATH=${FLASHGRAD_EMULATED_DIR}
  FLASHGRAD_CACHE_DIR=${FLASHGRAD_EMULATED_DIR}/cache)

# Ranks talk through shared memory only. CI runs as root, maybe on one core, and Open MPI does not free all it holds.
set(FLASHGRAD_MPI_ENVIRONMENT OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
  OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none NCCL_SOCKET_IFNAME=lo ASAN_OPTIONS=detect_leaks=0)

# For tests that include support/program.h.
if(TARGET flashgrad-gpt)
  set(mpirun "")
  if(TARGET flashgrad_mpi AND MPIEXEC_EXECUTABLE)
    string(JOIN " " mpirun env ${FLASHGRAD_MPI_ENVIRONMENT} ${MPIEXEC_EXECUTABLE})
  endif()
  add_library(flashgrad_program_testing INTERFACE)
  target_link_libraries(flashgrad_program_testing INTERFACE flashgrad_gpt fmt::fmt)
  target_compile_definitions(flashgrad_program_testing INTERFACE
    FLASHGRAD_GPT_PROGRAM="$<TARGET_FILE:flashgrad-gpt>" FLASHGRAD_MPIRUN="${mpirun}")
  add_dependencies(flashgrad_program_testing flashgrad-gpt)
endif()

# Builds the sources of FOLDER, or of the current folder, into test-<name>, and registers it under the label cpu. With
# DEVICES, tests that have "cuda" in their names are registered under gpu, and under emulated unless they also have
# "gpu_only".
function(flashgrad_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "DEVICES" "FOLDER" "")
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${ARG_FOLDER}/*.cpp)
  add_executable(test-${name} ${sources})
  target_link_libraries(test-${name} PRIVATE flashgrad_testing)
  target_link_options(test-${name} PRIVATE LINKER:--enable-new-dtags)
  set_target_properties(test-${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  flashgrad_optimize(test-${name} 0)
  if(TARGET test-headers)
    target_precompile_headers(test-${name} REUSE_FROM test-headers)
  endif()

  add_test(NAME ${name} COMMAND test-${name} --gtest_filter=-*cuda*)
  set_tests_properties(${name} PROPERTIES LABELS cpu)
  if(ARG_DEVICES)
    add_test(NAME ${name}-gpu COMMAND test-${name} --gtest_filter=*cuda*)
    set_tests_properties(${name}-gpu PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
  endif()
  if(ARG_DEVICES AND FLASHGRAD_EMULATOR)
    add_test(NAME ${name}-emulated COMMAND test-${name} --gtest_filter=*cuda*:-*gpu_only*)
    set_tests_properties(${name}-emulated PROPERTIES LABELS emulated ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT}")
  endif()
endfunction()

# Runs some of test-<name> again, on an older emulated GPU.
function(flashgrad_test_on_gpu name capability filter)
  if(FLASHGRAD_EMULATOR)
    add_test(NAME ${name}-emulated-${capability} COMMAND test-${name} --gtest_filter=${filter})
    set_tests_properties(${name}-emulated-${capability} PROPERTIES LABELS emulated
      ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT};FLASHGRAD_EMULATED_CARD=${capability}")
  endif()
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file ${folders})
  get_filename_component(folder ${list_file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

if(TARGET example-own_kernel)
  add_test(NAME example-own_kernel-gpu COMMAND example-own_kernel)
  set_tests_properties(example-own_kernel-gpu PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
  if(FLASHGRAD_EMULATOR)
    add_test(NAME example-own_kernel-emulated COMMAND example-own_kernel)
    set_tests_properties(example-own_kernel-emulated PROPERTIES LABELS emulated ENVIRONMENT "${FLASHGRAD_EMULATED_ENVIRONMENT}")
  endif()
endif()

find_package(Python3 3.10 QUIET)
if(FLASHGRAD_EMULATOR AND TARGET flashgrad-bench AND Python3_FOUND)
  add_test(NAME card COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/card.sh ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/bench/card.py
    ${PROJECT_BINARY_DIR})
  set_tests_properties(card PROPERTIES LABELS emulated)
endif()

add_test(NAME layers COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake)
set_tests_properties(layers PROPERTIES LABELS cpu)
