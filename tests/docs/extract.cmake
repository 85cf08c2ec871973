# Turns the C++ blocks of the Markdown files PAGES, which are a page and any checks of it, into the program OUTPUT. A
# block's opening fence says where it goes:
#   ```cpp             into main, after the blocks before it, whose names it may use or declare anew
#   ```cpp first       into main, before all others
#   ```cpp top         before main; a main that it defines is called page_main
#   ```cpp from PATH   nowhere, but each of its lines must be in that file of the project
# The umbrella header, <cassert>, <iostream> and the alias `fg` are always there, and page_test.h is there in main.
cmake_minimum_required(VERSION 3.22)

set(top "#include <flashgrad/flashgrad.h>\n#include <cassert>\n#include <iostream>\nnamespace fg = flashgrad;\n")
set(first "")
set(body "")
set(closing "")
set(destination "")
set(quoted "")
foreach(page ${PAGES})
  set(number 0)
  file(READ ${page} rest)
  while(rest MATCHES "^([^\n]*)\n(.*)$")
    set(line "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    if(line MATCHES "^ *```")
      set(destination "")
      set(quoted "")
      if(line MATCHES "```cpp from (.+)")
        file(READ ${CMAKE_CURRENT_LIST_DIR}/../../${CMAKE_MATCH_1} quoted)
      elseif(line MATCHES "```cpp (top|first)$")
        set(destination ${CMAKE_MATCH_1})
      elseif(line MATCHES "```cpp$")
        set(destination body)
        string(APPEND body "{\n")
        string(APPEND closing "}")
      elseif(line MATCHES "```cpp")
        message(FATAL_ERROR "${page}:${number}: this block would not be tested: ${line}")
      endif()
      set(line "#line ${number} \"${page}\"\n")
    elseif(quoted)
      string(STRIP "${line}" line)
      string(FIND "${quoted}" "${line}" found)
      if(found EQUAL -1)
        message(FATAL_ERROR "${page}:${number}: this is not in the file that it quotes: ${line}")
      endif()
    endif()
    if(destination)
      string(APPEND ${destination} "${line}\n")
    endif()
  endwhile()
endforeach()

if(NOT body MATCHES "\nassert\\(")
  message(FATAL_ERROR "${PAGES}: the test would check nothing. Add an assert to the page, or to its file in tests/docs/checks/")
endif()
# Only main itself may leave out its return, so the type is deduced.
string(REPLACE "\nint main(" "\nauto page_main(" top "${top}")
file(WRITE ${OUTPUT} "${top}#include \"page_test.h\"\nint main() {\nusing namespace page_test;\n"
  "const Scratch page_scratch;\n${first}${body}${closing}\n}\n")
