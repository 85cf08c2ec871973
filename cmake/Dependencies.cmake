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
