# Run as: cmake -DCOMPILER=<c++> -DINCLUDE=<folder of flashgrad/> -P traps.cmake
cmake_minimum_required(VERSION 3.22)

set(source ${CMAKE_CURRENT_LIST_DIR}/traps.cpp)
execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -DTRAPS -I${INCLUDE} ${source} ERROR_VARIABLE messages)

# The messages quote the file's own lines, whose comments must not count.
string(REGEX REPLACE ";    +// [^\n]*" "" messages "${messages}")
file(READ ${source} text)
string(REGEX MATCHALL "    // [^\n]*" traps "${text}")
foreach(trap ${traps})
  string(REGEX REPLACE "^ +// " "" words "${trap}")
  string(FIND "${messages}" "${words}" found)
  if(found EQUAL -1)
    message(SEND_ERROR "no message says \"${words}\":\n${messages}")
  endif()
endforeach()

list(LENGTH traps count)
string(REGEX MATCHALL "\n" lines "${messages}")
list(LENGTH lines length)
math(EXPR most "10 * ${count}")
if(count LESS 16 OR length GREATER most)
  message(SEND_ERROR "${count} traps gave ${length} lines:\n${messages}")
endif()
