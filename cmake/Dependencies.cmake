# Libraries come from the system if it has them, and otherwise as pinned releases.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
if(FLASHGRAD_TESTS)
  find_package(GTest REQUIRED)
endif()

if(FLASHGRAD_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(FLASHGRAD_BLAS)
  find_library(FLASHGRAD_OPENBLAS openblas PATH_SUFFIXES openblas-openmp)
endif()

# PCRE2 cuts text into words for GPT-2's tokenizer.
add_library(flashgrad_pcre2 INTERFACE)
find_path(FLASHGRAD_PCRE2_INCLUDE_DIR pcre2.h)
find_library(FLASHGRAD_PCRE2_LIBRARY pcre2-8)
if(FLASHGRAD_PCRE2_INCLUDE_DIR AND FLASHGRAD_PCRE2_LIBRARY)
  target_include_directories(flashgrad_pcre2 SYSTEM INTERFACE ${FLASHGRAD_PCRE2_INCLUDE_DIR})
  target_link_libraries(flashgrad_pcre2 INTERFACE ${FLASHGRAD_PCRE2_LIBRARY})
elseif(FLASHGRAD_PROGRAMS)
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE INTERNAL "")
  set(PCRE2_BUILD_TESTS OFF CACHE INTERNAL "")
  set(PCRE2_STATIC_PIC ON CACHE INTERNAL "")
  set(PCRE2_SUPPORT_JIT ON CACHE INTERNAL "")
  FetchContent_Declare(pcre2
    URL https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.44/pcre2-10.44.tar.bz2
    URL_HASH SHA256=d34f02e113cf7193a1ebf2770d3ac527088d485d4e047ed10e5d217c6ef5de96)
  FetchContent_MakeAvailable(pcre2)
  target_link_libraries(flashgrad_pcre2 INTERFACE pcre2-8-static)
endif()
