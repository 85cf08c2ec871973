add_subdirectory(gpt)

# Each file here is a whole program, and exits with a failure if its model does not learn.
if(FLASHGRAD_PROGRAMS)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    flashgrad_program(example-${name} ${source})
    if(FLASHGRAD_TESTS)
      add_test(NAME example-${name} COMMAND example-${name})
      set_tests_properties(example-${name} PROPERTIES LABELS cpu)
    endif()
  endforeach()
endif()

# own_model is a project of its own. Built here too, it is checked with the rest and serves the tests.
if(FLASHGRAD_PROGRAMS)
  flashgrad_program(own-gpt own_model/main.cpp)
  target_link_libraries(own-gpt PRIVATE flashgrad_gpt)
  flashgrad_program(example-own_kernel own_kernel/main.cpp)
  target_link_options(example-own_kernel PRIVATE LINKER:--enable-new-dtags)
endif()
