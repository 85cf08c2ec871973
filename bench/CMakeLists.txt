include(../tests/ops/table/table.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
flashgrad_program(flashgrad-bench ${sources})
target_link_libraries(flashgrad-bench PRIVATE flashgrad_gpt flashgrad_op_table fmt::fmt CLI11::CLI11
  nlohmann_json::nlohmann_json Threads::Threads)
# Most of a benchmark's compile time goes into the headers, so they are compiled as one file.
set_target_properties(flashgrad-bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Parsing flags and printing need no speed, and their libraries take long to optimise.
set_source_files_properties(main.cpp output.cpp PROPERTIES COMPILE_OPTIONS -O0)
