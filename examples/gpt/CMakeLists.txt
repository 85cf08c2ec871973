file(GLOB library_sources CONFIGURE_DEPENDS *.cpp attention/*.cpp)
add_library(flashgrad_gpt SHARED ${library_sources})
add_library(flashgrad::gpt ALIAS flashgrad_gpt)
target_link_libraries(flashgrad_gpt PUBLIC flashgrad)
foreach(library flashgrad_warnings fmt::fmt nlohmann_json::nlohmann_json flashgrad_pcre2)
  target_link_libraries(flashgrad_gpt PRIVATE $<BUILD_INTERFACE:${library}>)
endforeach()
set_target_properties(flashgrad_gpt PROPERTIES EXPORT_NAME gpt VERSION ${PROJECT_VERSION} SOVERSION 0)
flashgrad_optimize(flashgrad_gpt 1)

if(NOT FLASHGRAD_PROGRAMS)
  set_target_properties(flashgrad_gpt PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()

file(GLOB program_sources CONFIGURE_DEPENDS cli/*.cpp)
flashgrad_program(flashgrad-gpt ${program_sources})
target_link_libraries(flashgrad-gpt PRIVATE flashgrad_gpt fmt::fmt CLI11::CLI11)
if(TARGET flashgrad_mpi)
  add_dependencies(flashgrad-gpt flashgrad_mpi)
endif()
# Parsing flags needs no speed, and CLI11 takes long to optimise.
set_source_files_properties(cli/main.cpp PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS FLASHGRAD_VERSION="${PROJECT_VERSION}")
