file(GLOB sources CONFIGURE_DEPENDS *.cpp)
flashgrad_program(flashgrad-bench ${sources})
target_link_libraries(flashgrad-bench PRIVATE flashgrad_gpt fmt::fmt CLI11::CLI11 Threads::Threads)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
# Each benchmark has a `run` of its own.
set_target_properties(flashgrad-bench PROPERTIES UNITY_BUILD OFF)
