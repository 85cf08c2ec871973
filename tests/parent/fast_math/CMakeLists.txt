# A project that asks for fast maths in every way that it can.
cmake_minimum_required(VERSION 3.22)
project(app CXX)

add_compile_options(-Ofast -ffinite-math-only)
add_definitions(-funsafe-math-optimizations)
add_link_options(-ffast-math)

set(FLASHGRAD_CUDA OFF)
set(FLASHGRAD_MPI OFF)
include(FetchContent)
FetchContent_Declare(flashgrad SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
FetchContent_MakeAvailable(flashgrad)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE flashgrad::flashgrad)
