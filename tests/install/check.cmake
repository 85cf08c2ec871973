# Installs the build, moves the installation, trains with its flashgrad-gpt and builds two projects against it.

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${SCRATCH} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
file(MAKE_DIRECTORY ${SCRATCH})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${SCRATCH}/first)
set(prefix "${SCRATCH}/moved here")
file(RENAME ${SCRATCH}/first ${prefix})

file(GLOB_RECURSE headers ${prefix}/include/*)
list(REMOVE_ITEM headers ${prefix}/include/flashgrad/eigen.h ${prefix}/include/flashgrad/gtest.h)
foreach(header ${headers})
  file(STRINGS ${header} foreign REGEX "^#include <.*[./].*>")
  list(FILTER foreign EXCLUDE REGEX "<flashgrad/")
  if(foreign OR header MATCHES "/(backend|impl|support)\\.h$")
    message(FATAL_ERROR "${header} is internal, or needs more than the standard library: ${foreign}")
  endif()
endforeach()

run(${prefix}/bin/flashgrad-gpt train --data ${CMAKE_CURRENT_LIST_FILE} --out run --device cpu --preset tiny
  --steps 2 --layers 1 --width 16 --context 8)

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B consumer -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${prefix} -DEIGEN_HEADERS=${EIGEN_HEADERS})
run(${CMAKE_COMMAND} --build consumer)
run(${SCRATCH}/consumer/consumer run)

# examples/own_model as a user takes it: copied elsewhere, and built on the installation.
file(COPY ${CMAKE_CURRENT_LIST_DIR}/../../examples/own_model DESTINATION ${SCRATCH})
run(${CMAKE_COMMAND} -S own_model -B own_model/build -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER}
  -DCMAKE_PREFIX_PATH=${prefix})
run(${CMAKE_COMMAND} --build own_model/build)
run(${CMAKE_COMMAND} -E env FLASHGRAD_OWN_GPT=${SCRATCH}/own_model/build/own-gpt ${CLI_TESTS} --gtest_filter=Own*)
file(REMOVE_RECURSE ${SCRATCH})
