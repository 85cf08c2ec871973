set(dependencies flashgrad_flags fmt::fmt nlohmann_json::nlohmann_json flashgrad_pcre2 flashgrad_utf8proc flashgrad_csv
  flashgrad_iconv ZLIB::ZLIB)

# All but the commands. As an object library it is linked first, so its optimised copy of each template is the one kept.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS util/*.cpp data/*.cpp model/*.cpp config/*.cpp store/*.cpp train/*.cpp
  report/*.cpp)
add_library(flashgrad_gpt_core OBJECT EXCLUDE_FROM_ALL run.cpp ${sources})
target_include_directories(flashgrad_gpt_core PRIVATE ${FLASHGRAD_INCLUDE_DIR})
target_link_libraries(flashgrad_gpt_core PRIVATE ${dependencies})
flashgrad_optimize(flashgrad_gpt_core 1)
flashgrad_precompile(flashgrad_gpt_core)

add_library(flashgrad_gpt SHARED $<TARGET_OBJECTS:flashgrad_gpt_core>)
add_library(flashgrad::gpt ALIAS flashgrad_gpt)
set_target_properties(flashgrad_gpt PROPERTIES EXPORT_NAME gpt VERSION ${PROJECT_VERSION} SOVERSION 0)
flashgrad_hide_dependencies(flashgrad_gpt)

# A parent project that lacks CLI11 or toml++, and has no FLASHGRAD_PROGRAMS, gets the library without `command_line`.
if(TARGET CLI11::CLI11 AND TARGET flashgrad::toml)
  file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
  target_sources(flashgrad_gpt PRIVATE ${sources})
  list(APPEND dependencies CLI11::CLI11 flashgrad::toml)
  target_compile_definitions(flashgrad_gpt PRIVATE FLASHGRAD_VERSION="${PROJECT_VERSION}")
  # Parsing flags and printing need no speed, and their libraries take long to optimise.
  flashgrad_optimize(flashgrad_gpt 0)
  flashgrad_precompile(flashgrad_gpt)
endif()

target_link_libraries(flashgrad_gpt PUBLIC flashgrad)
foreach(library ${dependencies})
  target_link_libraries(flashgrad_gpt PRIVATE $<BUILD_INTERFACE:${library}>)
endforeach()

if(FLASHGRAD_PROGRAMS)
  flashgrad_program(flashgrad-gpt main.cpp)
  target_link_libraries(flashgrad-gpt PRIVATE flashgrad_gpt)
else()
  set_target_properties(flashgrad_gpt PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
