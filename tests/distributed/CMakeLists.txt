flashgrad_tests(distributed DEVICES)
if(NOT TARGET flashgrad_mpi)
  return()
endif()

# Ranks talk through shared memory only. CI runs as root, maybe on one core, and Open MPI does not free all it holds.
set(environment OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
  OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none NCCL_SOCKET_IFNAME=lo ASAN_OPTIONS=detect_leaks=0)

function(flashgrad_job name label ranks program)
  add_test(NAME distributed-${name}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${program}> ${ARGN})
  set(settings ${environment} FLASHGRAD_TEST_RANKS=${ranks})
  if(label STREQUAL emulated)
    list(APPEND settings ${FLASHGRAD_EMULATED_ENVIRONMENT})
  endif()
  set_tests_properties(distributed-${name} PROPERTIES LABELS ${label} ENVIRONMENT "${settings}" TIMEOUT 120)
endfunction()

flashgrad_job(two-ranks cpu 2 test-distributed --gtest_filter=-*cuda*)
if(FLASHGRAD_EMULATOR)
  flashgrad_job(two-ranks-emulated emulated 2 test-distributed --gtest_filter=*cuda*)
endif()

# NCCL takes one rank for each card.
execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE cards ERROR_QUIET TIMEOUT 20)
string(REGEX MATCHALL "GPU [0-9]+:" cards "${cards}")
list(LENGTH cards card_count)
if(card_count EQUAL 0)
  set(card_count 1)
endif()
flashgrad_job(nccl gpu ${card_count} test-distributed --gtest_filter=*cuda*)
set_tests_properties(distributed-nccl PROPERTIES SKIP_RETURN_CODE 77)

flashgrad_program(failing-job failing/main.cpp)
set_target_properties(failing-job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(test-distributed failing-job)
function(flashgrad_failing_job name status others message)
  flashgrad_job(${name} cpu 2 failing-job ${status} ${others})
  set_tests_properties(distributed-${name} PROPERTIES PASS_REGULAR_EXPRESSION ${message})
endfunction()
flashgrad_failing_job(rank-fails 3 waiting "rank 1 has exited with status 3, while rank 0 waits")
flashgrad_failing_job(rank-leaves 0 waiting "rank 1 has exited with status 0, while rank 0 waits")
flashgrad_failing_job(rank-fails-unseen 3 busy "rank 1 of 2 has failed, which ends the job")
